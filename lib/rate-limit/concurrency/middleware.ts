import { Socket } from 'node:net'
import type { NextFunction, Request, RequestHandler, Response } from 'express'
import { addHooks } from '../../http/gate'
import { isDisconnected } from '../../http/runtime'
import { resolveOption, sendMessage, toMiddleware } from '../answer'
import { keyFromAddress, keyFromGenerator } from '../client-key'
import { CONCURRENCY_LIMIT, parseConcurrencyOptions } from '../options'
import { Validator } from '../validations'
import { Slots } from './slots'
import type { ConcurrencyLimitOptions } from './types'

/** nginx's status for a request whose client has left. Only earlier middleware sees it. */
const CLIENT_CLOSED_REQUEST = 499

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
  const validator = new Validator(CONCURRENCY_LIMIT, settings.validate, slots.redis.report)

  async function admit(req: Request, res: Response, next: NextFunction): Promise<boolean> {
    slots.name.noteUse()
    if (skip && (await skip(req, res))) return true
    const clientKey =
      (keyGenerator && (await keyFromGenerator(req, res, keyGenerator, validator))) ??
      keyFromAddress(req, await resolveOption(settings.ipv6Subnet, req, res), validator)
    const limit = await resolveOption(settings.limit, req, res)

    // Other middleware may answer while the request waits, as one with a timeout does.
    const isOver = () => isDisconnected(res) || res.writableEnded
    const slot = await slots.acquire(clientKey, limit, isOver)
    if (slot.status === 'outage') throw slot.error
    if (isOver()) {
      // Earlier middleware may hold a slot or a charge until the response ends.
      if (!res.writableEnded) res.status(CLIENT_CLOSED_REQUEST).end()
      if (slot.status === 'acquired') await slot.release()
      return false
    }
    if (slot.status === 'acquired') {
      releaseWhenWorkEnds(req, res, slot.release)
      return true
    }
    // Nobody knows when a slot will be free, so this is the shortest wait that the header can say.
    if (limit > 0 && !res.headersSent) res.setHeader('Retry-After', '1')
    await (handler ? handler(req, res, next) : sendMessage(req, res, settings))
    return false
  }

  return toMiddleware(CONCURRENCY_LIMIT, admit)
}

/**
 * A handler that has not begun its answer goes on after its client has left, so it keeps its slot until it ends the
 * response. One that has begun is streaming, and stops with the connection: it may never end the response.
 */
function releaseWhenWorkEnds({ socket }: Request, res: Response, release: () => Promise<void>): void {
  let hasBegun = res.headersSent
  const begin = () => {
    hasBegun = true
    if (isDisconnected(res)) void release()
  }
  addHooks(res, { onHead: begin, beforeEnd: release })
  res.once('pipe', begin)
  res.once('close', () => void ((hasBegun || res.headersSent || isClosedByApp(socket)) && release()))

  const destroy = res.destroy.bind(res)
  res.destroy = (error) => {
    void release()
    return destroy(error)
  }
}

/** A client that leaves ends or resets the socket, and one with a timeout may close while the handler still runs. */
function isClosedByApp(socket: unknown): boolean {
  return socket instanceof Socket && socket.destroyed && !(socket.readableEnded || socket.errored || socket.timeout)
}
