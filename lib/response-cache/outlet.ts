import type { ServerResponse } from 'node:http'
import onHeaders from 'on-headers'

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

  res.writeHead = (status, message) => {
    if (typeof message === 'string') res.statusMessage = message
    if (headed) writeHead.call(res, status)
    else outlet ??= choose(client)
    return res
  }
  // Moves the status and headers among writeHead's arguments onto `res`.
  onHeaders(res, () => {})
  res.write = (...args: unknown[]) => {
    const [chunk = Buffer.alloc(0), callback] = readArguments(args)
    return !ended && open().write(chunk, callback)
  }
  res.end = (...args: unknown[]) => {
    const [chunk, callback] = readArguments(args)
    if (ended) return res
    if (!outlet && needsLength(res)) res.setHeader('Content-Length', chunk?.length ?? 0)
    const target = open()
    ended = true
    target.end(chunk, callback)
    return res
  }
}

/** The chunk is copied, since it is used after the call has returned. */
function readArguments(args: unknown[]): [Buffer | undefined, Callback | undefined] {
  const callback = args.find((arg) => typeof arg === 'function') as Callback | undefined
  const [chunk, encoding] = args.filter((arg) => arg !== callback) as [string?, BufferEncoding?]
  return [chunk == null ? undefined : Buffer.from(chunk, encoding), callback]
}

/** Node would add the length of a body that comes in one piece, if the headers were not fixed first. */
function needsLength(res: ServerResponse): boolean {
  const framed = ['content-length', 'transfer-encoding', 'trailer'].some((name) => res.hasHeader(name))
  return !framed && res.req.method !== 'HEAD' && res.statusCode !== 204 && res.statusCode !== 304
}

/** Holds the body back until it is known where it goes. */
export function later(res: ServerResponse, next: Promise<Outlet>): Outlet {
  const held: ((outlet: Outlet) => void)[] = []
  let outlet: Outlet | undefined
  let blocked = false
  next
    .then((chosen) => {
      outlet = chosen
      for (const step of held) step(chosen)
      if (blocked && !res.writableNeedDrain) res.emit('drain')
    })
    .catch((error) => res.destroy(error))
  return {
    write(chunk, callback) {
      if (outlet) return outlet.write(chunk, callback)
      held.push((chosen) => chosen.write(chunk, callback))
      blocked = true
      return false
    },
    end: (chunk, callback) =>
      outlet ? outlet.end(chunk, callback) : held.push((chosen) => chosen.end(chunk, callback)),
  }
}

/** Sends `body` in place of whatever the handler writes. */
export function endingWith(client: Outlet, body: Buffer | undefined): Outlet {
  return { ...nowhere, end: (_chunk, callback) => client.end(body, callback) }
}

interface Recording {
  /** The body has outgrown the limit, and is no longer kept. */
  overflow(size: number): void
  /** Takes the whole body, and returns where its last piece is to go. */
  end(body: Buffer): Outlet
}

/** Passes the body on as it comes, and keeps up to `limit` bytes of it. */
export function record(outlet: Outlet, limit: number, recording: Recording): Outlet {
  let chunks: Buffer[] | undefined = []
  let size = 0
  const keep = (chunk: Buffer) => {
    size += chunk.length
    if (!chunks?.push(chunk) || size <= limit) return
    chunks = undefined
    recording.overflow(size)
  }
  return {
    write(chunk, callback) {
      keep(chunk)
      if (!chunks) return outlet.write(chunk, callback)
      // Others wait for this body, so a slow client must not slow the handler down.
      outlet.write(chunk)
      return nowhere.write(chunk, callback)
    },
    end(chunk, callback) {
      if (chunk) keep(chunk)
      const last = chunks ? recording.end(Buffer.concat(chunks)) : outlet
      last.end(chunk, callback)
    },
  }
}
