// Drives the class behind `useChat`: node chat.js API CHAT_ID [REQUEST]. With no request it resumes.
// It prints the last message's parts at each change, and at the end how the chat stands.

const { AbstractChat, DefaultChatTransport } = await import(process.env.AI_PACKAGE);

const [api, id, request] = process.argv.slice(2);
const print = (value) => console.log(JSON.stringify(value));

const state = {
  status: "ready",
  messages: [],
  snapshot: (value) => structuredClone(value),
  pushMessage: (message) => state.replaceMessage(state.messages.length, message),
  popMessage: () => state.messages.pop(),
  replaceMessage(index, message) {
    state.messages[index] = structuredClone(message);
    if (message.role === "assistant") print({ parts: message.parts });
  },
};
const headers = { Authorization: "Bearer test-token" };
const transport = new DefaultChatTransport({ api, headers, body: JSON.parse(request ?? "{}") });
const chat = new (class extends AbstractChat {})({ id, state, transport });

await (request ? chat.sendMessage({ text: "hello" }) : chat.resumeStream());
const answers = chat.messages.filter((message) => message.role === "assistant");
print({ status: chat.status, error: chat.error?.message, answers });
