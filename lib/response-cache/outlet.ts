import type { ServerResponse } from 'node:http'
import onHeaders from 'on-headers'

/**
 * While this many bytes are held back, the handler is asked to pause. They then overfill any stream's buffer, which brings
 * a real 'drain': one that is emitted by hand does not reach the listeners behind `compression`.
 */
const MOST_HELD = 1 << 16

type Callback = () => void

/** Where a body goes. */
export interface Outlet {
  write(chunk: Buffer, callback?: Callback): boolean
  end(chunk?: Buffer, callback?: Callback): void
}

export interface Client extends Outlet {
  /** Fixes the status and headers that the response has now. */
  head(): void
}

export const nowhere: Outlet = {
  write(_chunk, callback) {
    if (callback) process.nextTick(callback)
    return true
  },
  end(_chunk, callback) {
    if (callback) process.nextTick(callback)
  },
}

/**
 * Stands between the handler and the client. Once the handler has settled its status and headers, `choose` is given the
 * way to the client, and returns where the body is to go.
 */
export function intercept(res: ServerResponse, choose: (client: Client) => Outlet): void {
  const { writeHead, write, end } = res as unknown as Record<
    'writeHead' | 'write' | 'end',
    (...args: unknown[]) => boolean
  >
  let outlet: Outlet | undefined
  let headed = false
  let ended = false
  const client: Client = {
    head() {
      writeHead.call(res, res.statusCode)
      headed = true
    },
    write: (chunk, callback) => write.call(res, chunk, undefined, callback),
    end: (chunk, callback) => end.call(res, chunk, undefined, callback),
  }
  const open = () => {
    // By way of later middleware, which adds its own headers at this moment.
    if (!outlet) res.writeHead(res.statusCode)
    outlet ??= choose(client)
    return outlet
  }

  // Named first: V8 puts a function literal that is assigned to a property in the old generation, request and all.
  const onWriteHead: ServerResponse['writeHead'] = (status, message) => {
    if (typeof message === 'string') res.statusMessage = message
    if (headed) writeHead.call(res, status)
    else outlet ??= choose(client)
    return res
  }
  const onWrite = (...args: unknown[]) => {
    const [chunk = Buffer.alloc(0), callback] = readArguments(args)
    return !ended && open().write(chunk, callback)
  }
  const onEnd = (...args: unknown[]) => {
    const [chunk, callback] = readArguments(args)
    if (ended) return res
    if (!outlet && needsLength(res)) res.setHeader('Content-Length', chunk?.length ?? 0)
    const target = open()
    ended = true
    target.end(chunk, callback)
    return res
  }
  res.writeHead = onWriteHead
  res.write = onWrite
  res.end = onEnd
  // Moves the status and headers among writeHead's arguments onto `res`.
  onHeaders(res, () => {})
}

/** The chunk is copied, since it is used after the call has returned. */
function readArguments(args: unknown[]): [Buffer | undefined, Callback | undefined] {
  const callback = args.find((arg) => typeof arg === 'function') as Callback | undefined
  const [chunk, encoding] = args.filter((arg) => typeof arg !== 'function') as [string?, BufferEncoding?]
  return [chunk == null ? undefined : Buffer.from(chunk, encoding), callback]
}

/** Node would add the length of a body that comes in one piece, if the headers were not fixed first. */
function needsLength(res: ServerResponse): boolean {
  const framed = ['content-length', 'transfer-encoding', 'trailer'].some((name) => res.hasHeader(name))
  return !framed && res.req.method !== 'HEAD' && res.statusCode !== 204 && res.statusCode !== 304
}

/** Holds the body back until it is known where it goes. */
export function later(res: ServerResponse, next: Promise<Outlet>): Outlet {
  const held: ((outlet: Outlet) => unknown)[] = []
  let size = 0
  let outlet: Outlet | undefined
  const release = (chosen: Outlet) => {
    outlet = chosen
    const results = held.splice(0).map((step) => step(chosen))
    if (size >= MOST_HELD && results.at(-1) === true) res.emit('drain')
  }
  next.then(release).catch((error) => res.destroy(error))
  return {
    write(chunk, callback) {
      if (outlet) return outlet.write(chunk, callback)
      held.push((chosen) => chosen.write(chunk, callback))
      size += chunk.length
      return size < MOST_HELD
    },
    end(chunk, callback) {
      if (outlet) outlet.end(chunk, callback)
      else held.push((chosen) => chosen.end(chunk, callback))
    },
  }
}

/** Sends `body` in place of whatever the handler writes. */
export function endingWith(client: Outlet, body: Buffer | undefined): Outlet {
  return { ...nowhere, end: (_chunk, callback) => client.end(body, callback) }
}

interface Recording {
  /** The most bytes to keep. */
  limit: number
  /** The length that the headers announce, or NaN. */
  length: number
  /** The body has outgrown the limit, and is no longer kept. */
  overflow(size: number): void
  /** Takes the body, and returns where its last piece is to go. */
  complete(body: Buffer): Outlet
}

/** Passes the body on as it comes, and keeps a copy. */
export function record(outlet: Outlet, recording: Recording): Outlet {
  let chunks: Buffer[] | undefined = []
  let size = 0
  const keep = (chunk: Buffer | undefined, last: boolean) => {
    if (!chunks) return
    if (chunk) chunks.push(chunk)
    size += chunk?.length ?? 0
    if (size > recording.limit) recording.overflow(size)
    // A client that has all the bytes it was promised may leave before the handler ends.
    else if (last || size === recording.length) outlet = recording.complete(Buffer.concat(chunks))
    else return
    chunks = undefined
  }
  return {
    write(chunk, callback) {
      keep(chunk, false)
      if (!chunks) return outlet.write(chunk, callback)
      // Others wait for this body, so a slow client must not slow the handler down.
      outlet.write(chunk)
      return nowhere.write(chunk, callback)
    },
    end(chunk, callback) {
      keep(chunk, true)
      outlet.end(chunk, callback)
    },
  }
}
