import type { Socket } from 'node:net'
import { Command } from 'ioredis'
import type { Argument } from './batch'
import type { Deadline } from './sending/deadline'

const PING = '*1\r\n$4\r\nping\r\n'

/**
 * A command that is never sent after its deadline, and that knows whether it was sent at all.
 *
 * Its arguments stay out of the `args` field, because ioredis copies that field into errors, and tracing tools copy it
 * into spans. They hold session ids, session data and cached values.
 */
export class DeadlineCommand extends Command {
  /** The socket that the command was last written to. */
  socket: Socket | undefined
  readonly #args: Argument[]
  readonly #deadline: Deadline

  constructor(name: string, args: Argument[], binary: boolean, deadline: Deadline) {
    super(name, [], { replyEncoding: binary ? null : 'utf8' })
    this.#args = args
    this.#deadline = deadline
  }

  override getSlot(): number {
    return new Command(this.name, this.#args).getSlot()
  }

  /** ioredis calls this just before each write: once it has connected, and again after each Cluster redirect. */
  override toWritable(socket: object): string | Buffer {
    // ioredis cannot be told to drop a command that it has queued, so a late one is replaced by a harmless one.
    if (this.#deadline.isOver) return PING
    this.socket = socket as Socket
    this.#deadline.restart()
    return encode(this.name, this.#args)
  }
}

/** Writes a command in Redis's protocol. ioredis would copy the arguments twice, and each text between Buffers again. */
function encode(name: string, args: Argument[]): string | Buffer {
  const chunks: Buffer[] = []
  let text = `*${args.length + 1}\r\n$${name.length}\r\n${name}\r\n`
  for (const arg of args) {
    if (typeof arg === 'object') {
      chunks.push(Buffer.from(`${text}$${arg.length}\r\n`), arg)
      text = '\r\n'
    } else text += `$${Buffer.byteLength(`${arg}`)}\r\n${arg}\r\n`
  }
  return chunks.length > 0 ? Buffer.concat([...chunks, Buffer.from(text)]) : text
}
