// The `compress` option. A page is stored as the handler made it, and each process compresses it once for each coding.
import type { IncomingHttpHeaders, ServerResponse } from 'node:http'
import { promisify } from 'node:util'
import zlib from 'node:zlib'
import { ownCopy } from '../cache/copies'
import { parseList } from '../http/headers'
import { createLru, getOrAdd } from '../shared/maps'
import type { GetHeader } from './conditional'
import { parseCacheControl } from './fields'

export type Encoding = 'br' | 'gzip' | 'identity'

/** A smaller body fits in one packet as it is. */
const MIN_BYTES = 1024
/** Higher levels take many times as long, and save a few percent. */
const BROTLI_QUALITY = 5
const COMPRESSIBLE =
  /^(text\/|font\/[ot]tf|application\/(wasm|(x-)?(nd)?json|(x-)?javascript|xml|yaml)|[^;]+\+(json|xml))/i

const brotli = promisify(zlib.brotliCompress)
const gzip = promisify(zlib.gzip)
const choices = createLru<Encoding>(100)

/** Returns undefined if the response is the same for every client, and so needs no `Vary`. */
export function chooseEncoding(header: GetHeader, size: number, request: IncomingHttpHeaders): Encoding | undefined {
  if (size < MIN_BYTES || header('content-encoding') || !COMPRESSIBLE.test(String(header('content-type'))))
    return undefined
  if (forbidsTransform(header('cache-control'))) return undefined
  const accepted = request['accept-encoding']
  // A range counts the bytes of the body as it is stored.
  if (!accepted || request.range || forbidsTransform(request['cache-control'])) return 'identity'
  return getOrAdd(choices, accepted, () => negotiate(accepted))
}

export async function compress(body: Buffer, encoding: Encoding): Promise<Buffer> {
  const { BROTLI_PARAM_QUALITY, BROTLI_PARAM_SIZE_HINT } = zlib.constants
  const params = { [BROTLI_PARAM_QUALITY]: BROTLI_QUALITY, [BROTLI_PARAM_SIZE_HINT]: body.length }
  return ownCopy(await (encoding === 'br' ? brotli(body, { params }) : gzip(body)))
}

/** `size` is undefined for a HEAD whose body has not been compressed yet. */
export function setEncoding(res: ServerResponse, encoding: Encoding, size: number | undefined): void {
  res.setHeader('Content-Encoding', encoding)
  if (size === undefined) res.removeHeader('Content-Length')
  else res.setHeader('Content-Length', `${size}`)
  // A strong ETag, a digest and a range are all about the exact bytes.
  const etag = res.getHeader('etag')
  if (typeof etag === 'string' && !etag.startsWith('W/')) res.setHeader('ETag', `W/${etag}`)
  for (const name of ['accept-ranges', 'content-digest', 'repr-digest', 'digest', 'content-md5'])
    if (res.hasHeader(name)) res.removeHeader(name)
}

function forbidsTransform(cacheControl: unknown): boolean {
  return parseCacheControl(cacheControl).has('no-transform')
}

/** RFC 9110, section 12.5.3. */
function negotiate(accepted: string): Encoding {
  const weights = new Map<string, number>()
  for (const member of parseList(accepted.toLowerCase()))
    weights.set(member.replace(/\s*;.*/s, ''), Number(/;\s*q\s*=([^;]*)/.exec(member)?.[1] ?? 1) || 0)
  const weightOf = (coding: string) => weights.get(coding) ?? weights.get('*') ?? 0
  const best = weightOf('br') >= weightOf('gzip') ? 'br' : 'gzip'
  return weightOf(best) > 0 && weightOf(best) >= (weights.get('identity') ?? 0) ? best : 'identity'
}
