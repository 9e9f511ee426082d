// The chat panel, which streams from /v1/chat/completions as any client would.

import { Failure, asFailure, call, chunksOf, read } from "./api.js";
import { byId, count, duration, element, keyed, setText, showProblem, update } from "./page.js";
import { findRequest } from "./requests.js";

const DRAW_MS = 50;
const SCROLLING_MS = 2000;
const BLOCK_LENGTH = 2000;
const READING_MS = 3000; // how long an error stays even if its cause is gone
const ENDINGS = { length: "The answer reached the model's limit.", abort: "An operator ended the answer." };

const conversation = byId("conversation");
let messages = [];
let abortController = null;
let problem = null;

function setProblem(error) {
  problem = error && Object.assign(error, { shownAt: performance.now() });
  showProblem("chat-problem", error);
  if (error?.requestId) byId("chat-problem").append(" ", idButton(error.requestId));
}

// Lists the models. That also tells whether the key is right and the router is serving, so it ends such errors.
export async function refreshModels(isOutdated) {
  const reply = await read("v1/models", "api-key").catch((error) => error);
  if (isOutdated()) return;
  if (reply instanceof Failure) {
    if (reply.kind !== "outage") setProblem(reply); // the page's own notice reports an outage
    return;
  }
  const names = reply.data.filter((model) => !model.role && !model.task).map((model) => model.id);
  if (names.length) update(byId("model"), names.map((name) => keyed(name, new Option(name, name))));
  const wasPassing = problem?.kind === "outage" || problem?.status === 503;
  const isOver = wasPassing && names.length && performance.now() - problem.shownAt > READING_MS;
  if (isOver || problem?.kind.endsWith("key")) setProblem(null);
}

function idButton(id) {
  const button = element("button", "id", id);
  button.title = "Show this request's timeline";
  button.onclick = () => findRequest(id);
  return button;
}

// A smooth scroll takes a moment to leave the end, and to follow the end meanwhile would cancel it.
let scrolledBackAt = -Infinity;
function noteScrollingBack(isBack) {
  if (isBack && conversation.scrollTop > 0) scrolledBackAt = performance.now();
}
conversation.onkeydown = (event) => noteScrollingBack(["Home", "PageUp", "ArrowUp"].includes(event.key));
conversation.addEventListener("wheel", (event) => noteScrollingBack(event.deltaY < 0), { passive: true });

// Changes the conversation, and follows its end only if the reader has not scrolled back.
function following(change) {
  const isAtEnd = conversation.scrollHeight - conversation.scrollTop - conversation.clientHeight < 8;
  change();
  if (isAtEnd && performance.now() - scrolledBackAt > SCROLLING_MS) conversation.scrollTop = conversation.scrollHeight;
}

// A paragraph that grows. It is drawn a few times a second, and in blocks, so that only its end is laid out anew.
class StreamedText {
  text = "";
  #drawn = 0;
  #tail = null;
  #timer = null;

  constructor(className) {
    this.element = element("p", className);
  }

  add(text) {
    this.text += text ?? "";
    if (text) this.#timer ??= setTimeout(() => this.draw(), DRAW_MS);
  }

  draw() {
    clearTimeout(this.#timer);
    const lines = this.text.slice(this.#drawn).match(/[^\n]*\n|[^\n]+/g) ?? [];
    [this.#timer, this.#drawn] = [null, this.text.length];
    following(() => {
      for (const line of lines) {
        if (!this.#tail) this.element.append(element("span", "", (this.#tail = new Text())));
        this.#tail.appendData(line);
        if (line.endsWith("\n") && this.#tail.length > BLOCK_LENGTH) this.#tail = null;
      }
    });
  }
}

async function ask(question) {
  const asked = [...messages, { role: "user", content: question }];
  const [thinking, answer] = [new StreamedText("thinking"), new StreamedText("assistant")];
  const footer = element("p", "about");
  const turn = element("div", "turn", element("p", "user", question), thinking.element, answer.element, footer);
  conversation.append(turn);
  conversation.scrollTop = conversation.scrollHeight;
  const began = performance.now();
  let requestId, usage, ending, failure;
  try {
    const fields = { model: byId("model").value || null, messages: asked, stream: true };
    const body = JSON.stringify({ ...fields, stream_options: { include_usage: true } });
    const reply = await call("v1/chat/completions", "api-key", { method: "POST", body, signal: abortController.signal });
    requestId = reply.headers.get("x-request-id");
    following(() => footer.append(idButton(requestId)));
    for await (const chunk of chunksOf(reply)) {
      if (chunk.error) throw new Failure("refusal", chunk.error.message, reply);
      const [choice] = chunk.choices;
      thinking.add(choice?.delta.reasoning_content);
      answer.add(choice?.delta.content);
      ending ??= ENDINGS[choice?.finish_reason];
      usage ??= chunk.usage;
    }
  } catch (error) {
    if (error.name !== "AbortError") failure = asFailure(error);
    ending = failure ? `The answer was cut off. ${failure.message}` : "You stopped the answer.";
  }
  if (!turn.isConnected) return;
  if (!requestId || (failure && !thinking.text && !answer.text)) {
    turn.remove();
    byId("question").value ||= question;
    setProblem(failure ?? null);
    return;
  }
  for (const part of [thinking, answer]) part.draw();
  const figures = usage && `${count(usage.completion_tokens)} tokens in ${duration((performance.now() - began) / 1000)}`;
  following(() => footer.append(...[figures, ending].filter(Boolean).map((text) => element("span", "", text))));
  messages = [...asked, { role: "assistant", content: answer.text }];
}

function setAnswering(isAnswering) {
  abortController = isAnswering ? new AbortController() : null;
  setText(byId("send"), isAnswering ? "Stop" : "Send");
  conversation.setAttribute("aria-busy", isAnswering); // a screen reader then reads the answer once, at its end
}

byId("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (abortController) return abortController.abort();
  const question = byId("question").value.trim();
  if (!question) return;
  byId("question").value = "";
  setProblem(null);
  setAnswering(true);
  await ask(question);
  setAnswering(false);
};

byId("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!abortController) byId("ask").requestSubmit();
};

byId("clear").onclick = () => {
  abortController?.abort();
  messages = [];
  conversation.replaceChildren();
  setProblem(null);
};
