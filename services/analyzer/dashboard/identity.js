// Who the analyzer takes this browser for.

import { call, offersSignIn } from "./api.js";
import { Feed } from "./feed.js";

// It changes only if somebody else signs in from another tab.
const PAUSE_MS = 60_000;
const ANONYMOUS = "anonymous";

/** @type {boolean | undefined} */
let hasProvider;

/** Its value is `null` without TLS, where nobody has a name. */
export const identity = new Feed(
  async (signal) => {
    const { name, expiresAt, signedIn } = await call("GetIdentity", {}, signal);
    if (name === ANONYMOUS && !expiresAt) return null;
    hasProvider ??= await offersSignIn();
    return { name, expiresAt, signedIn, hasProvider };
  },
  () => PAUSE_MS,
);
