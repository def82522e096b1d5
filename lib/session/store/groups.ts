// Which indexes should list a session, by its data.
import { randomBytes } from 'node:crypto'
import { KitError } from '../../shared/errors'
import { userIdToString } from '../../shared/ids'
import { type Data, decode } from '../data'
import { type Finder, isNone } from '../user-id'
import type { Content, Header } from './records'

const MAX_VALUES_PER_INDEX = 100

/** The sessions of a user if it has no `name`, and otherwise those with a value in one of the app's `indexes`. */
export interface Group {
  name?: string | undefined
  value: string
}

/** The parsed `indexes` option. */
type Finders = Map<string, Finder> | undefined

/** Throws if an index fails on the data, unless it `isStored`: that must stay readable, so such an index is left out. */
export function groupsOf(finders: Finders, user: string | undefined, data: Data, isStored = true): Group[] {
  const groups: Group[] = user === undefined ? [] : [{ value: user }]
  for (const [name, find] of finders ?? []) {
    try {
      for (const value of findValues(name, find, data)) groups.push({ name, value })
    } catch (error) {
      if (!isStored) throw error
    }
  }
  return groups
}

export function isInGroup({ device, indexed }: Header, { name, value }: Group): boolean {
  if (name === undefined) return device?.user === value
  return indexed?.some((entry) => entry[0] === name && entry[1] === value) ?? false
}

/** Gives a header a device, and an entry for each of the `groups`. One that has them is returned as it is. */
export function joinGroups(header: Header, groups: Group[]): Header {
  const missing = groups.filter((group) => !isInGroup(header, group))
  if (!missing.length) return header
  const user = groups.find(({ name }) => name === undefined)?.value ?? ''
  const indexed = [...(header.indexed ?? [])]
  for (const { name, value } of missing) if (name !== undefined) indexed.push([name, value, randomField()])
  return {
    ...header,
    device: header.device ?? { user, handle: randomField() },
    indexed: indexed.length ? indexed : undefined,
  }
}

/** Gives a header just the entries that new data calls for. One that has them is returned as it is. */
export function completeHeader(finders: Finders, { header, text }: Content, user: string | undefined): Header {
  if (!finders && (header.device || user === undefined)) return header
  const groups = groupsOf(finders, user, finders ? decode(text) : {}, false)
  // An entry of an index that only other instances know stays as it is.
  const kept = header.indexed?.filter(
    ([name, value]) => !finders?.has(name) || groups.some((group) => group.name === name && group.value === value),
  )
  const isSame = kept?.length === header.indexed?.length
  return joinGroups(isSame ? header : { ...header, indexed: kept?.length ? kept : undefined }, groups)
}

/** The header for another user, or for nobody. It keeps no entry. */
export function withoutEntries(header: Header): Header {
  return { ...header, device: undefined, indexed: undefined }
}

export function parseIndexValue(name: string, value: unknown): string {
  const text = userIdToString(value)
  if (text) return text
  const message = `A value of the index ${name} must be a string, a number or an object with its own toString`
  throw new KitError('ERK_BAD_INDEX_VALUE', message, { status: 500 })
}

function findValues(name: string, find: Finder, data: Data): Set<string> {
  const found = find(data)
  const values = (Array.isArray(found) ? found : [found]).filter((value) => !isNone(value))
  if (values.length <= MAX_VALUES_PER_INDEX) return new Set(values.map((value) => parseIndexValue(name, value)))
  const message = `The index ${name} gave more than ${MAX_VALUES_PER_INDEX} values for one session`
  throw new KitError('ERK_BAD_INDEX_VALUE', message, { status: 500 })
}

function randomField(): string {
  return randomBytes(9).toString('base64url')
}
