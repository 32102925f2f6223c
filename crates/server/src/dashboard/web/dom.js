// Builds elements, and brings a page up to date in place. A string only ever becomes a text node.

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = /** @type {const} */ (["onclick", "onsubmit", "oninput", "onpointermove", "onpointerleave"]);

/**
 * Creates an element.
 * @param {string} selector a tag and its classes, as in `td.number`
 * @param {Record<string, unknown>} attributes any that are false, null or undefined are left out
 * @param {Child[]} children
 * @returns {HTMLElement}
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const name of classes) if (name) element.classList.add(name);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value !== false && value != null)
      element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...flatten(children));
  return /** @type {HTMLElement} */ (element);
}

/**
 * @param {Child} child
 * @returns {(Node | string)[]}
 */
function flatten(child) {
  return Array.isArray(child) ? child.flatMap(flatten) : child ? [child] : [];
}

/**
 * Makes the children of `parent` match `content`. It changes only what differs, so that focus, selection,
 * scrolling and typed text survive a refresh.
 * @param {Element} parent
 * @param {Child} content
 */
export function update(parent, content) {
  const wanted = flatten(content).map((child) => (typeof child === "string" ? new Text(child) : child));
  const keys = new Set(wanted.map(identity));
  let old = parent.firstChild;
  for (const fresh of wanted) {
    while (old && !keys.has(identity(old))) old = drop(old);
    if (old && identity(old) === identity(fresh)) {
      copy(fresh, old);
      old = old.nextSibling;
    } else {
      parent.insertBefore(fresh, old);
    }
  }
  while (old) old = drop(old);
}

/**
 * Removes a node, and returns its next sibling.
 * @param {ChildNode} node
 */
function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

/**
 * Returns the key by which `update` matches old nodes with new ones. It includes a row's `data-key`, so that
 * a focused button is never reused for another row.
 * @param {Node} node
 */
function identity(node) {
  return node instanceof Element
    ? `${node.nodeName} ${node.classList[0]} ${node.getAttribute("data-key")}`
    : node.nodeName;
}

/**
 * @param {Node} fresh
 * @param {Node} old
 */
function copy(fresh, old) {
  if (!(fresh instanceof Element && old instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // The `open` attribute is left alone, since the user decides whether a disclosure is open.
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(fresh, name));
  update(old, [...fresh.childNodes]);
}

/** @param {string} selector the selector of an element that `index.html` has */
export function find(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}

/** Asks for the page to be drawn again. */
export function redraw() {
  dispatchEvent(new Event("redraw"));
}
