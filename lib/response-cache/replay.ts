// Answers a request from a stored page. All that takes time comes first, so the response is untouched if the body is gone.
import type { IncomingHttpHeaders, ServerResponse } from 'node:http'
import { findBody, shareBody } from '../cache/copies'
import type { Found } from '../cache/reader'
import { applyRange, convertToNotModified, isNotModified } from './conditional'
import { chooseEncoding, compress, type Encoding, setEncoding } from './encodings'
import { MAX_SECONDS } from './fields'
import type { CacheConfig } from './options'
import { addVary, applyChanges, findHeader, type Page } from './page'

export interface Reply {
  isNotModified: boolean
  encoding: Encoding | undefined
  /** A 304 or a HEAD needs none. */
  body: Buffer | undefined
}

/** Gives undefined if the page's body is no longer in Redis. */
export function prepareReply(
  res: ServerResponse,
  request: IncomingHttpHeaders,
  config: CacheConfig,
  found: Found,
): Reply | Promise<Reply | undefined> {
  const page = found.entry as Page
  const { head } = page
  const header = (name: string) => findHeader(head, name) ?? res.getHeader(name)
  const encoding = config.compress ? chooseEncoding(header, page.size, request) : undefined
  const reply: Reply = { isNotModified: isNotModified(head.status, header, request), encoding, body: undefined }
  const isEncoded = encoding && encoding !== 'identity'
  if (reply.isNotModified) return reply
  if (res.req.method === 'HEAD' && !(isEncoded && page.body)) {
    if (isEncoded) reply.body = findBody(`${head.id} ${encoding}`)
    return reply
  }
  const readBody = () => config.store.reader.readBody(found.key, page)
  const body = isEncoded ? encodeOnce(head.id, encoding, readBody) : readBody()
  if (!Buffer.isBuffer(body)) return body.then((body) => body && { ...reply, body })
  reply.body = body
  return reply
}

export function encodeOnce(id: string, encoding: Encoding, getBody: () => Buffer | Promise<Buffer | undefined>) {
  return shareBody(`${id} ${encoding}`, async () => {
    const body = await getBody()
    return body && compress(body, encoding)
  })
}

/** Gives `res` the head of the page, or of the 304 or 206 that the client asked for. Returns the body to send, if any. */
export function replay(
  res: ServerResponse,
  request: IncomingHttpHeaders,
  found: Found,
  reply: Reply,
): Buffer | undefined {
  const { head } = found.entry as Page
  applyChanges(res, head)
  res.setHeader('Age', `${Math.min(head.age + Math.floor(found.ageMs / 1000), MAX_SECONDS)}`)
  applyReply(res, reply)
  if (!reply.body || res.req.method === 'HEAD') return undefined
  return applyRange(res, reply.body, request)
}

export function applyReply(res: ServerResponse, { isNotModified, encoding, body }: Reply): void {
  if (encoding) addVary(res, 'Accept-Encoding')
  if (encoding && encoding !== 'identity') setEncoding(res, encoding, body?.length)
  if (isNotModified) convertToNotModified(res)
}
