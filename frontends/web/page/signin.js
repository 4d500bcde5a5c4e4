// Signing in and out. All tabs share one token, so a token is stored only once the server has accepted it.

import { Refusal, request, token } from "./api.js";
import { linkTo } from "./format.js";
import { useAction } from "./hooks.js";
import { forgetKept, keep, kept } from "./kept.js";
import { Empty, Problem, html } from "./ui.js";

const NOT_ACCEPTED = "That token is not accepted. The server may have a new one.";
let hasRefusedLink = false;

async function offer(given) {
  await request("access", { bearer: given }).catch((error) => {
    throw error.status === 401 ? new Refusal(401, NOT_ACCEPTED) : error;
  });
  token.set(given);
}

/**
 * `dawam serve` prints its token in a link. It is moved out of the address, which people copy and browsers keep.
 * Resolves to whether the address had one.
 */
export async function takeLinksToken() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (!given.has("token")) return false;
  history.replaceState(null, "", given.has("session") ? linkTo(given.get("session")) : "#/");
  await offer(given.get("token")).catch((error) => {
    hasRefusedLink = error.status === 401;
    // The link is gone, so a token that could not be checked is better than none.
    if (!hasRefusedLink && !token.get()) token.set(given.get("token"));
  });
  return true;
}

/** Once the token is gone, wipes this tab and loads the page anew. A tab that slept meanwhile does so as it loads. */
export async function leaveIfSignedOut() {
  if (token.get()) return keep("had token", true);
  if (!kept("had token")) return;
  await forgetKept();
  history.replaceState(null, "", location.pathname + location.search);
  location.reload();
}

export function signOut() {
  token.forget();
  leaveIfSignedOut();
}

export function SignIn({ enter }) {
  const action = useAction();
  function submit(event) {
    event.preventDefault();
    const field = event.target.elements.token;
    field.select();
    action.run(() => offer(field.value.trim().split("#token=").at(-1).split("&")[0]).then(enter));
  }
  const earlier = !action.state && (token.get() || hasRefusedLink) && Error(NOT_ACCEPTED);
  return html`
    <main class="gate">
      <${Empty} icon="key" title="Sign in to Dawam">
        <p>Open the link that <code>dawam serve</code> printed, or paste its token.</p>
        <form onSubmit=${submit}>
          <input name="token" type="password" autocomplete="off" aria-label="Token" placeholder="Token"
            pattern="\\s*[!-~]+\\s*" required ref=${focus} />
          <button class="primary">Sign in</button>
        </form>
        <${Problem} error=${action.error ?? earlier} />
        <p class="small">If this page is part of another site, sign in there first.</p>
      <//>
    </main>
  `;
}

/** `autofocus` works only once for each load of the page. */
const focus = (field) => field?.focus();
