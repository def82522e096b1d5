// A page is made from all that its request has read, in `router.param` and earlier middleware too. So each request gets
// its trace before the app sees it.
import { subscribe } from 'node:diagnostics_channel'
import { Server as HttpServer, type IncomingMessage } from 'node:http'
import type { Server, Socket } from 'node:net'
import { Trace } from '../cache/trace'
import { watchPreferences } from './preferences'

const TRACE = Symbol('trace')
type TracedRequest = IncomingMessage & { [TRACE]?: Trace }

const knownServers = new WeakSet<Server>()
let isFollowing = false
let needsPreferences = false

export function followRequests(isCautious: boolean): void {
  needsPreferences ||= isCautious
  if (isFollowing) return
  isFollowing = true
  subscribe('http.server.request.start', (message) => begin((message as { request: IncomingMessage }).request))
  // HTTP/2 has no such channel in every version of Node, so its servers are found by their connections.
  subscribe('net.server.socket', (message) => {
    const { server } = (message as { socket: Socket & { server?: Server } }).socket
    if (!server || server instanceof HttpServer || knownServers.has(server)) return
    knownServers.add(server)
    if (server.listenerCount('request') > 0) server.prependListener('request', begin)
  })
}

/** A serverless adapter calls the app directly, so there the trace starts at the cache. */
export function traceOf(req: TracedRequest): Trace {
  req[TRACE] ??= new Trace()
  return req[TRACE]
}

function begin(req: IncomingMessage): void {
  traceOf(req).enter()
  if (needsPreferences) watchPreferences(req)
}
