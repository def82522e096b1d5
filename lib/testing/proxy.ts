import { once } from 'node:events'
import { type AddressInfo, connect, createServer, type NetConnectOpts, type Socket } from 'node:net'

/** A TCP proxy on a free loopback port, which a test can cut. */
export class CuttableProxy {
  isCut = false
  readonly #sockets = new Set<Socket>()
  readonly #server = createServer({ noDelay: true }, (client) => this.#accept(client))

  constructor(
    readonly target: NetConnectOpts,
    /** Carries the bytes of one connection, in both directions. */
    readonly relay = (client: Socket, server: Socket): unknown => client.pipe(server).pipe(client),
  ) {}

  /** Resolves with the port. */
  async listen(): Promise<number> {
    await once(this.#server.listen(0, '127.0.0.1'), 'listening')
    return (this.#server.address() as AddressInfo).port
  }

  /** Drops every connection, and each new one until `isCut` is false again. */
  cut(): void {
    this.isCut = true
    for (const socket of this.#sockets) socket.destroy()
  }

  close(): void {
    this.cut()
    this.#server.close()
  }

  #accept(client: Socket): void {
    if (this.isCut) return void client.destroy()
    const server = connect({ ...this.target, noDelay: true })
    this.#track(client, server)
    this.#track(server, client)
    this.relay(client, server)
  }

  #track(socket: Socket, peer: Socket): void {
    this.#sockets.add(socket)
    socket.on('error', () => peer.destroy()).on('close', () => this.#sockets.delete(socket))
  }
}
