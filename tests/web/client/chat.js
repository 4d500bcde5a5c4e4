// Drives the AI SDK's chat, which is what `useChat` wraps. Each line of stdin is one action, and gets one line of stdout.
import { createInterface } from "node:readline";
import * as ai from "ai";

const [api, id, who, tools] = process.argv.slice(2);
const headers = { who };
let seen;

class Chat extends ai.AbstractChat {}

// As in React, a message is copied whenever it changes, so a change that the SDK does not report is never shown.
function open(messages) {
  const state = {
    status: "ready",
    messages,
    snapshot: structuredClone.bind(globalThis),
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
  };
  const chat = new Chat({
    id,
    state,
    transport: new ai.DefaultChatTransport({ api, headers, body: { tools: JSON.parse(tools) }, fetch: watched }),
    sendAutomaticallyWhen: (options) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(options),
    onToolCall: ({ toolCall }) => void seen.toolCalls.push(toolCall),
    onData: (part) => seen.data.push(part),
  });
  return chat;
}

// Records the traffic, and breaks the connection after the first text that has `dropAt`.
async function watched(url, options) {
  seen.requests.push(options.body ? JSON.parse(options.body) : url);
  const response = await fetch(url, options);
  if (response.status !== 200) return response;
  const watch = new TransformStream({
    transform(text, controller) {
      if (seen.dropAt && seen.stream.includes(seen.dropAt)) throw new TypeError("network error");
      seen.stream += text;
      controller.enqueue(text);
    },
  });
  const body = response.body.pipeThrough(new TextDecoderStream()).pipeThrough(watch);
  return new Response(body.pipeThrough(new TextEncoderStream()), response);
}

let chat = open([]);
for await (const line of createInterface({ input: process.stdin })) {
  const { action, dropAt, ...argument } = JSON.parse(line);
  seen = { requests: [], stream: "", toolCalls: [], data: [], dropAt };
  if (action === "reload") {
    chat = open(await (await fetch(`${api}/${encodeURIComponent(id)}/messages`, { headers })).json());
  } else {
    await chat[action](Object.keys(argument).length ? argument : undefined);
  }
  // A request that the SDK sends by itself is not awaited.
  do await new Promise((resolve) => setTimeout(resolve, 5));
  while (["submitted", "streaming"].includes(chat.status));
  const filled = chat.messages.filter((message) => message.parts.length);
  if (filled.length) await ai.validateUIMessages({ messages: filled });
  console.log(JSON.stringify({ ...seen, messages: chat.messages, error: chat.error?.message ?? null }));
}
