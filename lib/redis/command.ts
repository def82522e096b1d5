import type { Socket } from 'node:net'
import slotOf from 'cluster-key-slot'
import type { Command } from 'ioredis'
import { getOrAdd } from '../shared/maps'
import type { Argument, Send } from './batch'
import type { Client } from './topology'

const PING = '*1\r\n$4\r\nping\r\n'

/** Asked just before each write of a command: once ioredis has connected, and again after each Cluster redirect. */
export type MayWrite = (socket: Socket) => boolean

const commandClasses = new WeakMap<object, ReturnType<typeof defineCommandClass>>()

/** Returns the function that sends commands on `client`, for keys in the slot of `key`. */
export function createSend(client: Client, key: string, mayWrite: MayWrite): Send {
  const GuardedCommand = getOrAdd(commandClasses, Object.getPrototypeOf(client), () => defineCommandClass(client))
  return (name, args, binary = false) => {
    const command = new GuardedCommand(name, args, binary, key, mayWrite)
    client.sendCommand(command)
    return command.promise
  }
}

/**
 * A client takes only the commands of its own copy of ioredis, which need not be the one that the kit resolves. So the
 * class is taken from a command that the client's `call` makes for a stand-in.
 */
function defineCommandClass(client: Client) {
  const standIn = { options: {}, sendCommand: (command: Command) => command.constructor }
  const Base = Reflect.apply(client.call, standIn, ['ping']) as unknown as typeof Command

  /**
   * The arguments stay out of the `args` field, because ioredis copies that field into errors, and tracing tools copy it
   * into spans. They hold session ids, session data and cached values.
   */
  return class extends Base {
    #args: Argument[]
    readonly #key: string
    #mayWrite: MayWrite | undefined

    constructor(name: string, args: Argument[], binary: boolean, key: string, mayWrite: MayWrite) {
      super(name, [], { replyEncoding: binary ? null : 'utf8' })
      this.#args = args
      this.#key = key
      this.#mayWrite = mayWrite
      // ioredis gives each command a function that V8 allocates in its old generation. Through that, a finished command
      // would keep all the requests of its batch in memory until a full garbage collection.
      const release = () => {
        this.#args = []
        this.#mayWrite = undefined
      }
      this.promise.then(release, release)
    }

    override getSlot(): number {
      return slotOf(this.#key)
    }

    /** ioredis cannot be told to drop a command that it has queued, so an unwanted one is replaced by a harmless one. */
    override toWritable(socket: object): string | Buffer {
      return this.#mayWrite?.(socket as Socket) ? encode(this.name, this.#args) : PING
    }
  } as new (
    ...parameters: [name: string, args: Argument[], binary: boolean, key: string, mayWrite: MayWrite]
  ) => Command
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
