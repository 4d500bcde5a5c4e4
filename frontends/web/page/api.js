// The HTTP API of docs/http.md. Each address is relative, so the page works wherever the app is mounted.

const TOKEN = `dawam token ${location.pathname}`;
const VERDICT_SECONDS = 10;

/** Emits "refused" when the server does not know the caller, and "changed" when a request has changed a session. */
export const server = new EventTarget();

export class Refusal extends Error {
  /** The status is 0 if no answer came. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => localStorage.getItem(TOKEN),
  set: (value) => localStorage.setItem(TOKEN, value),
  forget: () => localStorage.removeItem(TOKEN),
};

/** A browser resolves `.` and `..` in a path, even if encoded. So they get a zero-width space, which no id can have. */
const segment = (part) => encodeURIComponent(part === "." || part === ".." ? `${part}\u200b` : part);

export const at = (session, ...rest) => ["sessions", ...[session, ...rest].map(segment)].join("/");

export const randomId = (bytes = 12) =>
  Array.from(crypto.getRandomValues(new Uint8Array(bytes)), (byte) => byte.toString(16).padStart(2, "0")).join("");

/** Keeps the digits of an integer that is too large for JavaScript, since an approver must see the real one. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value,
  );

/** `bearer` is a token to try in place of the stored one. */
export async function request(path, { body, bearer, signal = AbortSignal.timeout(body ? 120_000 : 30_000) } = {}) {
  const isFile = body instanceof Blob,
    headers = isFile ? {} : { "Content-Type": "application/json" };
  if (bearer ?? token.get()) headers.Authorization = `Bearer ${bearer ?? token.get()}`;
  const options = body ? { method: "POST", body: isFile ? body : JSON.stringify(body) } : {};
  const response = await fetch(path, { headers, signal, ...options }).catch(() => {
    throw new Refusal(0, "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && !bearer) server.dispatchEvent(new Event("refused"));
  const said = await response.json().catch(() => ({}));
  throw new Refusal(response.status, said.error ?? `The server answered with the status ${response.status}.`);
}

export const get = async (path) => parse(await (await request(path)).text());

export async function post(path, body) {
  await request(path, { body });
  server.dispatchEvent(new Event("changed"));
}

/** Sends a control, and throws if the session soon rejects it. Decisions on calls go through `decisions.js`. */
export async function control(session, payload) {
  const id = randomId();
  await post(at(session, "inputs"), { id, type: "control", payload });
  const answer = await get(`${at(session, "answers", id)}?wait=${VERDICT_SECONDS}`);
  if (answer.state === "rejected") throw new Refusal(400, answer.text);
  server.dispatchEvent(new Event("changed"));
}

/** Explains the error of a request that creates a session. A name that the caller may not see gives 404. */
export function explainName(error) {
  if (error.status === 409) throw Error("That name is taken. Choose another.");
  throw error.status === 404 ? Error("That name is taken, or is not one that you may use. Choose another.") : error;
}

/** The first pages of summaries, whether there are more, and whether there were too many to sort. */
export async function list(filters, pages, size) {
  const found = new Map(),
    query = new URLSearchParams(filters);
  let page;
  do {
    if (page) query.set("page", page.next);
    page = await get(`sessions?size=${size}&${query}`);
    for (const summary of page.summaries) found.set(summary.session, summary);
  } while (page.next && --pages > 0);
  return { summaries: [...found.values()], hasMore: Boolean(page.next), isPartial: page.is_partial };
}
