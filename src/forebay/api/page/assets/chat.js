// The playground: a streamed chat, or for a model with no chat template, a completion of each message.

import { chartModel } from "./activity.js";
import { call, events } from "./api.js";
import { byId, duration, html, number, offer, showChoice } from "./dom.js";
import { generates, keyOf } from "./history.js";
import { acceptImages, hasImages, restoreImages, takeImages, thumbnail } from "./images.js";

const [turns, message, speaker] = ["turns", "message", "speaker"].map(byId);
let tasks = new Map();
let visionModels = new Set();
let conversation = [];
let underWay = null;

/** A model's task may be unknown until it has been loaded once. Until then it is taken for a chat model. */
export const mayTalk = ({ task }) => task === null || generates(task);

export function showPlayground({ models }) {
  const able = models.filter(mayTalk).toSorted((a, b) => (a.task === null) - (b.task === null));
  tasks = new Map(able.flatMap(({ name, adapters, task }) => [name, ...adapters].map((each) => [each, task ?? "chat"])));
  byId("playground").hidden = !tasks.size;
  offer(speaker, [...tasks].map(([name, task]) => [name, task === "chat" ? name : `${name} (completes text)`]));
  visionModels = new Set(able.flatMap(({ name, adapters, takes_images }) => (takes_images ? [name, ...adapters] : [])));
  acceptImages(visionModels.has(speaker.value));
}

function showSpeaker() {
  showChoice(speaker);
  acceptImages(visionModels.has(speaker.value));
  chartModel(keyOf(speaker.value));
}

export function chatWith(name) {
  speaker.value = name;
  showSpeaker();
  message.focus({ preventScroll: true });
  byId("playground").scrollIntoView({ block: "nearest" });
}

/** Send and Stop are two buttons that never move, so that the second click of a double click does nothing. */
function setUnderWay(controller) {
  underWay = controller;
  byId("send").ariaDisabled = Boolean(controller);
  byId("stop").ariaDisabled = !controller;
}

function request(question) {
  const [temperature, max_tokens] = ["temperature", "most"].map((id) => (byId(id).value ? byId(id).valueAsNumber : null));
  const body = { model: speaker.value, temperature, max_tokens, stream: true, stream_options: { include_usage: true } };
  if (tasks.get(speaker.value) !== "chat" && !Array.isArray(question.content)) return ["v1/completions", { ...body, prompt: question.content }];
  const system = byId("system").value.trim() ? [{ role: "system", content: byId("system").value }] : [];
  return ["v1/chat/completions", { ...body, messages: [...system, ...conversation, question] }];
}

let following = false;

/** Keeps the newest text in view, unless the reader has scrolled away. Tokens can come faster than frames, so it measures once a frame. */
function follow() {
  if (following) return;
  following = true;
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  requestAnimationFrame(() => {
    if (atEnd) turns.scrollTop = turns.scrollHeight;
    following = false;
  });
}

async function stream([path, body], signal, { thought, answer }) {
  const began = performance.now();
  let first, last, finish, usage;
  for await (const event of events(await call(path, signal, body))) {
    const [choice] = event.choices;
    usage = event.usage;
    if (!choice) continue;
    last = performance.now();
    first ??= last;
    finish = choice.finish_reason;
    follow();
    thought.appendData(choice.delta?.reasoning ?? "");
    answer.appendData(choice.text ?? choice.delta.content ?? "");
  }
  const count = usage.completion_tokens;
  return [
    `${number(count)} token${count === 1 ? "" : "s"}`,
    last > first && `${number((1000 * (count - 1)) / (last - first))}/s`,
    `first in ${duration((first - began) / 1000)}`,
    finish === "length" && "cut off at the limit",
    tasks.size > 1 && body.model,
  ].filter(Boolean).join(" · ");
}

async function withImages(text, images) {
  const urls = await Promise.all(images.map(({ url }) => url));
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return text.trim() ? [...parts, { type: "text", text }] : parts;
}

async function ask(content, images) {
  const [question, reply] = [{ role: "user", content }, { thought: new Text(), answer: new Text() }];
  const [note, own] = [html("small", {}), conversation];
  const turn = html("div", { class: "turn assistant", "aria-busy": true }, html("p", { class: "thought" }, reply.thought), html("p", { class: "answer" }, reply.answer), note);
  turns.append(html("p", { class: "turn user" }, images.length > 0 && html("span", { class: "images" }, images.map(thumbnail)), content), turn);
  turns.scrollTop = turns.scrollHeight;
  setUnderWay(new AbortController());
  let outcome = "Stopped";
  try {
    if (images.length) question.content = await withImages(content, images);
    outcome = await stream(request(question), underWay.signal, reply);
  } catch (error) {
    if (!underWay.signal.aborted) {
      outcome = error.status ? error.message : "The connection to the server was lost.";
      note.className = "error";
      if (!reply.answer.data) {
        message.value ||= content;
        restoreImages(images);
      }
    }
  }
  if (reply.answer.data) own.push(question, { role: "assistant", content: reply.answer.data });
  follow();
  note.append(outcome);
  turn.removeAttribute("aria-busy");
  setUnderWay(null);
}

byId("compose").onsubmit = (event) => {
  event.preventDefault();
  const content = message.value;
  if (underWay || !(content.trim() || hasImages())) return;
  message.value = "";
  ask(content, takeImages());
};
byId("compose").addEventListener("invalid", () => (byId("settings").open = true), true);
message.onkeydown = (event) => {
  if (event.key === "Escape") underWay?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!underWay) byId("compose").requestSubmit();
};
speaker.onchange = showSpeaker;
byId("stop").onclick = () => underWay?.abort();
byId("clear").onclick = () => {
  underWay?.abort();
  conversation = [];
  takeImages();
  turns.replaceChildren();
  message.focus();
};
