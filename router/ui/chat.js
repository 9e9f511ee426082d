// The chat panel, which streams from /v1/chat/completions as any client would.

import { byId, call, element, read, showProblem } from "./page.js";

let messages = [];
let abortController = null;

export async function listModels() {
  const names = (await read("v1/models", "api-key")).data.map((model) => model.id);
  const list = byId("model");
  if (names.join("\n") !== [...list.options].map((option) => option.value).join("\n")) {
    list.replaceChildren(...names.map((name) => new Option(name, name, false, name === list.value)));
  }
}

async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", part; !(part = await reader.read()).done; ) {
    const events = (buffer + part.value).split("\n\n");
    buffer = events.pop();
    for (const event of events) if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
  }
}

async function ask(question) {
  const asked = [...messages, { role: "user", content: question }];
  const user = element("p", "user", question);
  const thinking = element("p", "thinking");
  const answer = element("p", "assistant");
  const conversation = byId("conversation");
  conversation.append(user, thinking, answer);
  try {
    const body = JSON.stringify({ model: byId("model").value, messages: asked, stream: true });
    const options = { method: "POST", body, signal: abortController.signal };
    const reply = await call("v1/chat/completions", "api-key", options);
    for await (const chunk of chunksOf(reply)) {
      if (chunk.error) throw new Error(chunk.error.message);
      const delta = chunk.choices[0]?.delta ?? {};
      if (delta.reasoning_content) thinking.append(delta.reasoning_content);
      if (delta.content) answer.append(delta.content);
      conversation.scrollTop = conversation.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") showProblem("chat-problem", error.message);
    if (user.isConnected && !answer.textContent) {
      for (const part of [user, thinking, answer]) part.remove();
      byId("question").value ||= question;
    }
  }
  if (user.isConnected) messages = [...asked, { role: "assistant", content: answer.textContent }];
}

byId("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (abortController) return abortController.abort();
  const question = byId("question").value.trim();
  if (!question) return;
  abortController = new AbortController();
  byId("question").value = "";
  byId("send").textContent = "Stop";
  showProblem("chat-problem", "");
  await ask(question);
  abortController = null;
  byId("send").textContent = "Send";
};

byId("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!abortController) byId("ask").requestSubmit();
};

byId("clear").onclick = () => {
  abortController?.abort();
  messages = [];
  byId("conversation").replaceChildren();
};
