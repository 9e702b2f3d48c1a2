// Views describe elements, and `render` changes only what differs. An element that stays keeps its
// focus, hover, scroll position and selection. Strings only ever become text nodes or attributes.

/**
 * @typedef {object} Description
 * @property {string} tag
 * @property {Record<string, any>} props Attributes, and also `key`, `style` and `onEVENT`.
 * @property {(Description | string)[]} children
 */
/** @typedef {Description | string | false | null | undefined | Content[]} Content */

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** @type {WeakMap<Node, Description>} */
const rendered = new WeakMap();

/**
 * @param {string} tag
 * @param {Record<string, any>} [props]
 * @param {Content[]} children
 * @returns {Description}
 */
export function h(tag, props = {}, ...children) {
  return { tag, props, children: flatten(children) };
}

/**
 * Makes the children of `parent` match `content`.
 * @param {Element} parent
 * @param {Content} content
 */
export function render(parent, content) {
  const wanted = flatten([content]);
  const existing = [...parent.childNodes];
  const existingIdentities = identities(existing.map((node) => rendered.get(node) ?? ""));
  const unused = new Map(existing.map((node, index) => [existingIdentities[index], node]));
  const nodes = identities(wanted).map((identity, index) => {
    const node = unused.get(identity) ?? create(parent, wanted[index]);
    unused.delete(identity);
    update(node, wanted[index]);
    return node;
  });
  // Removing first means that the nodes which stay need not be moved, which would blur them.
  for (const node of unused.values()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Content[]} content
 * @returns {(Description | string)[]}
 */
function flatten(content) {
  return content.flatMap((item) => (Array.isArray(item) ? flatten(item) : item ? [item] : []));
}

/**
 * Names each item by its tag and key or first class, so that a sibling's arrival does not displace it.
 * @param {(Description | string)[]} items
 */
function identities(items) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  return items.map((item) => {
    const kind = typeof item === "string" ? "" : `${item.tag} ${item.props.key ?? item.props.class?.split(" ")[0]}`;
    const count = (counts.get(kind) ?? 0) + 1;
    counts.set(kind, count);
    return `${count} ${kind}`;
  });
}

/**
 * @param {Element} parent
 * @param {Description | string} item
 * @returns {ChildNode}
 */
function create(parent, item) {
  if (typeof item === "string") return document.createTextNode(item);
  const isSvg = item.tag === "svg" || parent.namespaceURI === SVG_NAMESPACE;
  return isSvg ? document.createElementNS(SVG_NAMESPACE, item.tag) : document.createElement(item.tag);
}

/**
 * @param {ChildNode} node
 * @param {Description | string} item
 */
function update(node, item) {
  if (typeof item === "string") {
    if (node.nodeValue !== item) node.nodeValue = item;
    return;
  }
  const element = /** @type {HTMLElement | SVGElement} */ (node);
  const before = rendered.get(element)?.props ?? {};
  for (const name of Object.keys({ ...before, ...item.props })) {
    if (name !== "key" && before[name] !== item.props[name]) setProp(element, name, before[name], item.props[name]);
  }
  rendered.set(element, item);
  render(element, item.children);
}

/**
 * @param {HTMLElement | SVGElement} element
 * @param {string} name
 * @param {any} before
 * @param {any} value
 */
function setProp(element, name, before, value) {
  if (name.startsWith("on")) {
    if (before) element.removeEventListener(name.slice(2), before);
    if (value) element.addEventListener(name.slice(2), value);
  } else if (name === "style") {
    // The content security policy forbids the attribute, but not the object.
    for (const property of Object.keys({ ...before, ...value })) {
      element.style.setProperty(property, value?.[property] ?? "");
    }
  } else if (value === undefined || value === false) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true ? "" : String(value));
  }
}
