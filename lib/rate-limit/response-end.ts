import type { Response } from 'express'
import { addHooks } from '../http/gate'
import { isDisconnected } from '../http/runtime'

/**
 * Runs `task` when the app ends the response, and holds the end back until the task has finished. The client's next
 * request then sees what the task did, and a serverless platform does not freeze the process before it. The task starts
 * after the code that ended the response has returned, and must not reject.
 */
export function beforeEnd(res: Response, task: () => Promise<unknown>): void {
  if (res.writableEnded) return void task()
  addHooks(res, { beforeEnd: () => Promise.resolve().then(task) })
}

/** Calls `listener` when the response has been sent or its connection has closed, or at once if that has happened. */
export function onClose(res: Response, listener: () => void): void {
  if (isDisconnected(res)) listener()
  else res.once('close', listener)
}
