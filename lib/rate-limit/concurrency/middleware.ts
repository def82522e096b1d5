import type { NextFunction, Request, RequestHandler, Response } from 'express'
import { getHttp2Stream, isDisconnected } from '../../http/runtime'
import { keyFromAddress, keyFromGenerator } from '../client-key'
import { outageError, sendMessage } from '../denial'
import { createMiddleware, type Outcome, resolveOption } from '../request-handler'
import { beforeEnd, onClose } from '../response-end'
import { Validator } from '../validations'
import { CONCURRENCY_LIMIT, parseConcurrencyOptions } from './options'
import { Slots } from './slots'
import type { ConcurrencyLimitOptions } from './types'

/**
 * Limits how many of a client's requests run at once, across all processes.
 *
 * @example
 * app.post('/export', concurrencyLimit({ redis, limit: 2, wait: '5s' }), handler)
 */
export function concurrencyLimit(options: ConcurrencyLimitOptions): RequestHandler {
  const settings = parseConcurrencyOptions(options)
  const { skip, keyGenerator, handler } = settings
  const slots = new Slots(CONCURRENCY_LIMIT, settings)
  const validator = new Validator(CONCURRENCY_LIMIT, settings.validate, slots.redis.report, slots.origin)

  async function handleRequest(req: Request, res: Response, next: NextFunction): Promise<Outcome> {
    validator.checkCreatedInHandler()
    if (skip && (await skip(req, res))) return 'pass'
    const clientKey =
      (keyGenerator && keyFromGenerator(req, await keyGenerator(req, res), validator)) ??
      keyFromAddress(req, await resolveOption(settings.ipv6Subnet, req, res), validator)
    const limit = await resolveOption(settings.limit, req, res)

    // Other middleware may answer while the request waits, as one with a timeout does.
    const isOver = () => isDisconnected(res) || res.writableEnded
    const slot = await slots.acquire(clientKey, limit, isOver)
    if (slot.status === 'outage') throw outageError(slot.error)
    if (isOver()) {
      if (slot.status === 'acquired') await slot.release()
      return 'stop'
    }
    if (slot.status === 'acquired') {
      releaseWhenWorkEnds(req, res, slot.release)
      return 'pass'
    }
    // Nobody knows when a slot will be free, so this is the shortest wait that the header can say.
    if (limit > 0 && !res.headersSent) res.setHeader('Retry-After', '1')
    await (handler ? handler(req, res, next) : sendMessage(req, res, settings))
    return 'stop'
  }

  return createMiddleware(CONCURRENCY_LIMIT, handleRequest)
}

/** A handler goes on after its client has left, so a closed connection alone does not end the work. */
function releaseWhenWorkEnds(req: Request, res: Response, release: () => Promise<void>): void {
  beforeEnd(res, release)

  const destroy = res.destroy.bind(res)
  res.destroy = (error) => {
    void release()
    return destroy(error)
  }

  // A stream that is piped to the response stops when the connection closes, and never ends the response.
  let pipes = 0
  res.on('pipe', () => (isDisconnected(res) ? void release() : pipes++))
  res.on('unpipe', () => isDisconnected(res) || pipes--)
  onClose(res, () => void (pipes > 0 && release()))
  onClosedByApp(req, res, () => void (res.headersSent && release()))
}

/** Express closes the connection, and never ends the response, if a handler fails after it has begun its answer. */
function onClosedByApp({ socket }: Request, res: Response, listener: () => void): void {
  const stream = getHttp2Stream(res)
  // A stream that the client resets is aborted before it is destroyed.
  if (stream) stream.once('aborted', () => stream.destroyed && stream.rstCode === 0 && listener())
  // A client that leaves ends or resets the socket. A socket with a timeout may close while the handler still runs.
  else onClose(res, () => void (socket.readableEnded || socket.errored || socket.timeout || listener()))
}
