// What an xterm sends for a key.

const cursorKeys = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
const functionKeys = { F1: "P", F2: "Q", F3: "R", F4: "S" };
const numberedKeys = { Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21 };
const plainKeys = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };

// sequenceFor returns undefined for a key that is the browser's, or that types text.
export function sequenceFor({ key, ctrlKey, altKey, shiftKey, metaKey }, applicationKeys) {
  const modifiers = 1 + Number(shiftKey) + 2 * Number(altKey) + 4 * Number(ctrlKey);
  const letter = cursorKeys[key] ?? functionKeys[key];
  if (metaKey || (shiftKey && (key === "Tab" || key === "Insert"))) return undefined;
  if (letter && modifiers > 1) return `\x1b[1;${modifiers}${letter}`;
  if (letter) return `\x1b${applicationKeys || functionKeys[key] ? "O" : "["}${letter}`;
  if (numberedKeys[key]) return `\x1b[${numberedKeys[key]}${modifiers > 1 ? `;${modifiers}` : ""}~`;
  if (plainKeys[key]) return (altKey ? "\x1b" : "") + plainKeys[key];
  // Both together are AltGr, and Ctrl with Shift copies and pastes.
  if (ctrlKey === altKey || (ctrlKey && shiftKey && key !== "_")) return undefined;
  if (ctrlKey && /^[ -_a-z]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 0x1f);
  return altKey && /^[ -~]$/.test(key) ? `\x1b${key}` : undefined;
}
