// A small HTTP client. Node's own would cost as much as the app does, and push the app out of the CPU's caches.
import { connect, type Socket } from 'node:net'

export interface Answer {
  /** The status line and the header fields. */
  head: string
  body: Buffer
}

/** Returns undefined until the bytes hold the whole response. */
export function parseAnswer(bytes: Buffer): Answer | undefined {
  const headEnd = bytes.indexOf('\r\n\r\n')
  if (headEnd < 0) return undefined
  const head = bytes.toString('latin1', 0, headEnd)
  let rest = bytes.subarray(headEnd + 4)
  const length = head.match(/^content-length: (\d+)/im)?.[1]
  if (length) return rest.length < Number(length) ? undefined : { head, body: rest }

  const chunks: Buffer[] = []
  for (let start = rest.indexOf('\n') + 1; start > 0; start = rest.indexOf('\n') + 1) {
    const size = Number.parseInt(rest.toString('latin1', 0, start), 16)
    if (rest.length < start + size + 2) break
    if (size === 0) return { head, body: Buffer.concat(chunks) }
    chunks.push(rest.subarray(start, start + size))
    rest = rest.subarray(start + size + 2)
  }
  return undefined
}

/** Carries one request at a time. */
export class Connection {
  readonly #socket: Socket
  #received: Buffer | undefined
  #waiting?: { resolve(answer: Answer): void; reject(error: Error): void }

  constructor(port: number) {
    this.#socket = connect({ host: '127.0.0.1', port, noDelay: true })
      .on('data', (chunk) => this.#receive(chunk))
      .on('error', (error) => this.#waiting?.reject(error))
      .on('close', () => this.#waiting?.reject(new Error('The app closed a connection')))
  }

  send(request: string): Promise<Answer> {
    return new Promise((resolve, reject) => {
      this.#waiting = { resolve, reject }
      this.#socket.write(request, (error) => error && reject(error))
    })
  }

  #receive(chunk: Buffer): void {
    this.#received = this.#received ? Buffer.concat([this.#received, chunk]) : chunk
    const answer = parseAnswer(this.#received)
    if (!answer) return
    this.#received = undefined
    this.#waiting?.resolve(answer)
  }
}
