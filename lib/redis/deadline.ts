import { Command } from 'ioredis'
import type { Argument } from './script'
import type { Client } from './topology'

export class Timeout extends Error {
  override readonly name = 'Timeout'
}

export type Send = (client: Client, name: string, args: Argument[], binary?: boolean) => Promise<unknown>

/**
 * ioredis holds commands back while it connects or follows a redirect, and cannot be told to forget one. So a command
 * that reaches a socket after its deadline goes out as a PING.
 */
class PerishableCommand extends Command {
  deadline = { passed: false }

  override toWritable(socket: object): string | Buffer {
    return this.deadline.passed ? '*1\r\n$4\r\nping\r\n' : super.toWritable(socket)
  }
}

/** Runs `work`, and rejects with a `Timeout` after `limit` milliseconds. Nothing that it sends goes out later. */
export function withDeadline<Reply>(limit: number, work: (send: Send) => Promise<Reply>): Promise<Reply> {
  const deadline = { passed: false }
  const send: Send = (client, name, args, binary) => {
    const command = new PerishableCommand(name, args, { replyEncoding: binary ? null : 'utf8' })
    command.deadline = deadline
    client.sendCommand(command)
    return command.promise
  }

  return new Promise((resolve, reject) => {
    const due = performance.now() + limit
    const expire = () => {
      deadline.passed = true
      reject(new Timeout(`no answer within ${limit} ms`))
    }
    // A stalled event loop runs its timers before it reads its sockets. Give back the time that the stall took.
    let timer = setTimeout(() => {
      timer = setTimeout(() => setImmediate(expire), Math.max(0, Math.min(performance.now() - due, limit)))
    }, limit)
    void work(send)
      .then(resolve, reject)
      .finally(() => clearTimeout(timer))
  })
}
