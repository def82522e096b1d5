import { ServerResponse } from 'node:http'
import { Writable } from 'node:stream'
import { headersOf } from './changes'

/**
 * Returns a function that makes a finished response as new, with the headers that it has now, and leading nowhere.
 * Express has bound the rest of the route to this very object, so only thus can the handler run after the client has its
 * answer, without earlier middleware (a rate limit, a log) running twice.
 */
export function rewinder(res: ServerResponse): () => void {
  const headers = headersOf(res)
  return () => {
    // Earlier middleware has wrapped these for the response that has gone.
    const { writeHead, flushHeaders, write, end, on } = ServerResponse.prototype
    Object.assign(res, new ServerResponse(res.req), {
      statusCode: 200,
      statusMessage: '',
      writeHead,
      flushHeaders,
      write,
      end,
      on,
    })
    for (const [name, value] of headers) res.setHeader(name, value)
    const sink = new Writable({ write: (_chunk, _encoding, done) => done() }).on('drain', () => res.emit('drain'))
    res.assignSocket(Object.assign(sink, { setTimeout() {} }) as never)
    const hangUp = () => sink.destroy()
    res.once('finish', hangUp)
    // Express destroys the request's socket if a handler fails halfway, and by now that may carry another request.
    res.req.socket = new Proxy(res.req.socket, {
      get: (socket, name) => (name === 'destroy' ? hangUp : Reflect.get(socket, name)),
    })
  }
}
