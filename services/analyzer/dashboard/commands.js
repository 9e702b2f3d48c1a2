// Commands that the page suggests must work as they are typed, so each says which analyzer it is for.

const USUAL_SERVERS = ["127.0.0.1:7700", "localhost:7700"];
const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])$/;
// The analyzer's sentences also mention commands only by their name, and those are not to be run.
const RUNNABLE = /^weir ((decisions|login|status)$|[a-z-]+ (?!--help$))/;

/**
 * @param {string} text Anything but a command that calls the analyzer stays as it is.
 * @param {URL | Location} [page]
 */
export function addressed(text, page = location) {
  const { protocol, host, hostname, port, pathname } = page;
  // A proxy may pass on only pages, so its address says nothing about the one that commands need.
  const isProxied = !port || !["/", "/index.html"].includes(pathname);
  if (!RUNNABLE.test(text) || text.includes(" --server") || isProxied || USUAL_SERVERS.includes(host)) return text;
  // A shell would take the brackets of an IPv6 address for a pattern.
  const server = host.startsWith("[") ? `'${host}'` : host;
  return `${text} --server ${server}${protocol === "http:" && !LOOPBACK.test(hostname) ? " --insecure" : ""}`;
}

/**
 * For a tooltip, which cannot set anything as code.
 * @param {string} text
 */
export function withAddresses(text) {
  return text.replace(/`([^`]+)`/g, (_, code) => `\`${addressed(code)}\``);
}
