// An OpenID provider on loopback, for the tests of signing in. It asks for an account's name, and for no password.
// Usage: node provider.mjs NPM_PREFIX SETTINGS_JSON, where the settings are {client, accounts: {NAME: [GROUP]}}.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { text } from "node:stream/consumers";
import { pathToFileURL } from "node:url";

const LIFETIME_SECONDS = 600;
// The package's own pages would load a font from the internet.
const FORM = `<!doctype html><title>Provider</title><link rel="icon" href="data:,">
<form method="post"><label>Account <input name="account"></label><button>Continue</button></form>`;

const [prefix, settings] = process.argv.slice(2);
const { client, accounts } = JSON.parse(settings);
const library = createRequire(resolve(prefix, "package.json")).resolve("oidc-provider");
const { Provider } = await import(pathToFileURL(library).href);

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;

const provider = new Provider(issuer, {
  clients: [client],
  claims: { email: ["email", "email_verified"], groups: ["groups"] },
  // Otherwise only the userinfo endpoint has these claims.
  conformIdTokenClaims: false,
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@example.com`, email_verified: true, groups: accounts[sub] }),
  }),
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  jwks: { keys: [generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  ttl: Object.fromEntries(
    ["AccessToken", "Grant", "IdToken", "Interaction", "Session"].map((kind) => [kind, LIFETIME_SECONDS]),
  ),
  renderError: (context, error) => (context.body = error),
});

async function interact(request, response) {
  if (request.method !== "POST") return response.writeHead(200, { "content-type": "text/html" }).end(FORM);
  const { params } = await provider.interactionDetails(request, response);
  const accountId = new URLSearchParams(await text(request)).get("account");
  if (!Object.hasOwn(accounts, accountId)) {
    const refusal = { error: "access_denied", error_description: "there is no such account" };
    return provider.interactionFinished(request, response, refusal);
  }
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

const serve = provider.callback();
server.on("request", (request, response) =>
  (request.url.startsWith("/interaction/") ? interact : serve)(request, response),
);
console.log(`listening on ${issuer}`);
