// A message's way from the message box into its session's log. It is kept all the way, so that nothing is lost.
//
// 1. The box holds the draft. Sending moves it to the outbox at once, so the person can type on.
// 2. The outbox's messages are delivered in order, and each stays there until the log has it.
// 3. One that cannot be delivered, or that the session rejects, goes back into the box, before what is there.
// 4. Such a message may have arrived, and only the reply been lost. So the draft remembers it as `returned`. While the
//    draft still begins with it, it is sent by itself under its old id, and so is delivered once.
//
// A session that has yet to be started has the name "".

import { randomId } from "./api.js";
import { useKept } from "./hooks.js";
import { forgetFile, keep, kept } from "./kept.js";

const EMPTY = { text: "", files: [] };
const deliveries = new Map();

export const draftOf = (session) => ({ ...EMPTY, ...kept(`draft ${session}`) });
const outboxOf = (session) => kept(`outbox ${session}`) ?? [];
const setDraft = (session, draft) => keep(`draft ${session}`, draft);
const setOutbox = (session, messages) => keep(`outbox ${session}`, messages.length ? messages : null);

export const useDraft = (session) => ({ ...EMPTY, ...useKept(`draft ${session}`)[0] });
export const useOutbox = (session) => useKept(`outbox ${session}`, [])[0];

export const isBlank = ({ text, files }) => !text.trim() && !files.length;

export const edit = (session, change) => setDraft(session, { ...draftOf(session), ...change });

export function send(session) {
  const messages = split(draftOf(session)).filter((message) => message && !isBlank(message));
  setOutbox(session, [...outboxOf(session), ...messages.map((message) => ({ id: randomId(), ...message }))]);
  setDraft(session, null);
}

/** The returned message, if the draft still begins with it unchanged, and the rest of the draft. */
function split({ text, files, returned }) {
  const has = (some) => (file) => some.some(({ key }) => key === file.key);
  const beginsWithIt = returned && (!returned.text || `${text}\n`.startsWith(`${returned.text}\n`));
  if (!beginsWithIt || !returned.files.every(has(files))) return [null, { text, files }];
  const rest = returned.text ? text.slice(returned.text.length + 1) : text;
  return [returned, { text: rest, files: files.filter((file) => !has(returned.files)(file)) }];
}

/** Calls `deliver` with each message that is not yet sent. It goes on if the person leaves the session's view. */
export function deliverAll(session, deliver) {
  const unsent = () => outboxOf(session).filter((message) => !message.isSent);
  async function run() {
    try {
      for (let next; (next = unsent()[0]); ) {
        await deliver(next);
        setOutbox(session, outboxOf(session).map((one) => (one === next ? { ...one, isSent: true } : one)));
      }
    } catch (error) {
      giveBack(session, unsent(), unsent()[0]);
      throw error;
    }
  }
  if (!deliveries.has(session)) deliveries.set(session, run().finally(() => deliveries.delete(session)));
  return deliveries.get(session);
}

/** Hands the session that the first message has started whatever was entered since. */
export function moveTo(session) {
  const [first, ...later] = outboxOf(""),
    draft = draftOf("");
  if (first) setOutbox(session, [{ ...first, isSent: true }, ...later]);
  setOutbox("", []);
  setDraft("", null);
  if (!isBlank(draft)) giveBack(session, [draft]);
}

/** Acts on what the log says of the messages. */
export function settle({ session, fates }) {
  const rejected = outboxOf(session).filter(({ id, isSent }) => isSent && fates.get(id) === "rejected");
  if (rejected.length) giveBack(session, rejected);
  const [returned, rest] = split(draftOf(session));
  if (returned && fates.has(returned.id)) {
    setOutbox(session, [...outboxOf(session), { ...returned, isSent: true }]);
    setDraft(session, rest);
  }
  const taken = outboxOf(session).filter(({ id }) => fates.get(id) === "taken");
  if (taken.length) remove(session, taken);
  taken.flatMap((message) => message.files).forEach(forgetFile);
}

function giveBack(session, messages, returned) {
  const all = [...messages, draftOf(session)].filter((message) => !isBlank(message));
  if (!all.length) return;
  remove(session, messages);
  setDraft(session, {
    returned,
    text: all.map((message) => message.text).filter(Boolean).join("\n"),
    files: all.flatMap((message) => message.files),
  });
}

function remove(session, messages) {
  const ids = new Set(messages.map((message) => message.id));
  setOutbox(session, outboxOf(session).filter((message) => !ids.has(message.id)));
}
