// Checks Kubernetes objects against the schemas in npm's @kubernetes-models packages, and prints the problems as JSON.
// Standard input is a JSON list of pairs: the folder of a package, and an object of one of its kinds.
import { readFileSync } from "node:fs";
import { join } from "node:path";

function problemOf(Kind, object) {
  try {
    new Kind(object).validate();
    return null;
  } catch (error) {
    return error.message;
  }
}

// The schemas allow unknown fields, which an API server drops. A field is known if a value of no JSON type is refused.
function* unknownFields(isValid, value, path) {
  for (const [key, own] of Object.entries(value)) {
    value[key] = Symbol();
    const isKnown = !isValid();
    value[key] = own;
    if (!isKnown) yield `${path}.${key} is not in the schema`;
    else if (own && typeof own === "object") yield* unknownFields(isValid, own, `${path}.${key}`);
  }
}

const problems = [];
for (const [folder, object] of JSON.parse(readFileSync(0, "utf8"))) {
  const module = await import(join(folder, object.apiVersion, `${object.kind}.js`));
  const Kind = (module.default ?? module)[object.kind]; // some of the packages are CommonJS
  const problem = problemOf(Kind, object);
  const found = problem ? [problem] : unknownFields(() => !problemOf(Kind, object), object.spec, "spec");
  problems.push(...[...found].map((each) => `${object.kind}: ${each}`));
}
console.log(JSON.stringify(problems));
