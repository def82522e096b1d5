import { createHash } from 'node:crypto'
import { badOption, storedName } from '../shared/validate'

/** Printable ASCII, without the braces and the `#` that separate the parts of a key. */
const PLAIN = /^[ -"$-z|~]{1,128}$/

/**
 * Makes any text safe as one part of a key: it cannot run into the next part or choose a hash slot. Other than plain
 * text is hashed, as UTF-16, because UTF-8 would turn all lone surrogates into the same character.
 */
export function escapeKeyPart(text: string): string {
  return PLAIN.test(text) ? text : `#${createHash('sha256').update(text, 'utf16le').digest('base64url')}`
}

/** Makes text match only itself in a pattern of SCAN. */
export function escapePattern(text: string): string {
  return text.replace(/[\\*?[\]]/g, '\\$&')
}

/** The text in a key's first braces, from which Redis Cluster computes the slot. */
export function firstHashTag(key: string): string | undefined {
  return textInBraces(key, key.indexOf('{'))
}

export function lastHashTag(key: string): string | undefined {
  return textInBraces(key, key.lastIndexOf('{'))
}

function textInBraces(key: string, open: number): string | undefined {
  const close = key.indexOf('}', open)
  return open >= 0 && close > open + 1 ? key.slice(open + 1, close) : undefined
}

/** A stray brace would change which part of a key picks its slot. A whole `{tag}` is the user's way to pick one. */
export function parsePrefix(value: unknown, name: string): string {
  if (typeof value === 'string' && /^[^{}]*(\{[^{}]+\}[^{}]*)?$/.test(value))
    return value.trim() && storedName(value, name)
  throw badOption(name, 'text with no braces but for one whole {tag}', value)
}
