import assert from 'node:assert/strict'
import { type ChildProcess, fork } from 'node:child_process'
import path from 'node:path'
import { brotliDecompressSync, gunzipSync } from 'node:zlib'
import type { AppSettings } from './app'
import { type Answer, Connection } from './connection'
import { DEPLOYMENTS, type Deployment, redisCounts, startPostgres } from './deployment'
import type { Entrant } from './line-up'
import type { Probes } from './probes'
import type { Result, Section } from './report'
import type { Scenario } from './scenarios'

/** A way to measure: by CPU time or by the wall clock. */
export interface Mode {
  nodeFlags: string[]
  measure(instances: Instance[], scenario: Scenario, rounds?: number): Promise<Result[]>
  ratio: Section['ratio']
}

function reply<Message>(app: ChildProcess): Promise<Message> {
  return new Promise((resolve, reject) => {
    const ended = () => reject(new Error('An app ended early'))
    app.once('disconnect', ended).once('message', (message) => {
      app.off('disconnect', ended)
      resolve(message as Message)
    })
  })
}

/** One entrant's app, in a process of its own so that no other warms or spoils its compiled code, and its users. */
export class Instance {
  /** How many requests have been made. The users take turns, so this says who is next. */
  position = 0
  readonly #cookies: string[] = []
  readonly #connections: Connection[]

  static async start(entrant: Entrant, scenario: Scenario, [execPath, ...execArgv]: string[]): Promise<Instance> {
    const deployment = await DEPLOYMENTS[scenario.redis ?? 'local']()
    const settings: AppSettings = {
      entrant,
      scenario,
      redis: { url: deployment.url, isCluster: deployment.isCluster },
      postgres: entrant.session === 'connect-pg-simple' ? (await startPostgres()).url : undefined,
    }
    const env = { ...process.env, NODE_ENV: 'production' }
    const app = fork(path.join(__dirname, 'app.js'), [JSON.stringify(settings)], { execPath, execArgv, env })
    const { port, notes } = await reply<{ port: number; notes: string[] }>(app)
    return new Instance([entrant.name, ...notes].join(', '), entrant, scenario, deployment, app, port)
  }

  private constructor(
    readonly name: string,
    readonly entrant: Entrant,
    readonly scenario: Scenario,
    readonly deployment: Deployment,
    readonly app: ChildProcess,
    readonly port: number,
  ) {
    this.#connections = Array.from({ length: scenario.connections }, () => new Connection(port))
  }

  /** Signs the users in and fills the cache. Then checks that the first few get right answers, from the cache too. */
  async prepare(): Promise<void> {
    const { users, writes } = this.scenario
    if (this.entrant.session) {
      // connect-pg-simple creates its table on the first request.
      await this.#signIn(this.#connections[0] as Connection, 0)
      await this.#inWaves(1, users, (connection, user) => this.#signIn(connection, user))
    }
    await this.send(users)

    const loads = await this.probe('loads')
    await this.#inWaves(0, 50, async (connection, position) => {
      const { id } = JSON.parse(decode(await this.#visit(connection, position)))
      assert.equal(id, this.#lesson(position), `${this.name} gave a wrong answer`)
      if (!writes || !this.entrant.session) return
      const visits = decode(await connection.send(this.#format('/visits', position)))
      assert.equal(visits, '2', `${this.name} lost a write to a session`)
    })
    if (this.entrant.cache) assert.equal(await this.probe('loads'), loads, `${this.name} did not store its pages`)
  }

  /** Makes the next requests in lock-step waves: one on each connection, and the next when all are answered. */
  send(requests: number): Promise<void> {
    const first = this.position
    this.position += requests
    return this.#inWaves(first, this.position, (connection, position) => this.#visit(connection, position))
  }

  /** The text of a request. */
  request(position: number, lesson = this.#lesson(position)): string {
    return this.#format(`/lessons/${lesson}`, position % this.scenario.users)
  }

  /** Resolves with a function that checks that the requests since now did what the scenario says. */
  async watch(): Promise<(requests: number) => Promise<void>> {
    const counts = async () => ({ loads: await this.probe('loads'), ...(await redisCounts(this.deployment)) })
    const before = await counts()
    return async (requests) => {
      const { session, limit, cache } = this.entrant
      const { urls, writes, restMs } = this.scenario
      const after = await counts()
      const loads = after.loads - before.loads
      if (cache && urls !== 'new') assert.equal(loads, 0, `${this.name} missed the cache ${loads} times`)
      else assert(loads >= requests, `${this.name} skipped the handler`)
      if (limit || (session && (writes || restMs)) || (cache && urls === 'new')) {
        assert(after.changes - before.changes >= requests, `${this.name} did not write to Redis for each request`)
      }
    }
  }

  probe(name: keyof Probes): Promise<number> {
    this.app.send(name)
    return reply(this.app)
  }

  async stop(): Promise<void> {
    for (const client of this.deployment.clients) client.disconnect()
    await new Promise((resolve) => this.app.once('exit', resolve).kill('SIGKILL') || resolve(undefined))
  }

  async #inWaves(from: number, to: number, task: (connection: Connection, position: number) => Promise<unknown>) {
    for (let first = from; first < to; first += this.#connections.length) {
      await Promise.all(this.#connections.slice(0, to - first).map((each, index) => task(each, first + index)))
    }
  }

  async #signIn(connection: Connection, user: number): Promise<void> {
    const { head } = await connection.send(this.#format('/sign-in', user))
    this.#cookies[user] = head.match(/^set-cookie: ([^;]+)/im)?.[1] ?? assert.fail(`${this.name} set no cookie`)
  }

  async #visit(connection: Connection, position: number): Promise<Answer> {
    const answer = await connection.send(this.request(position))
    const isRight =
      answer.head.startsWith('HTTP/1.1 200') &&
      /^x-ratelimit-remaining:/im.test(answer.head) === Boolean(this.entrant.limit) &&
      /^content-encoding:/im.test(answer.head) === Boolean(this.scenario.compression)
    if (!isRight) assert.fail(`${this.name} answered:\n${answer.head}`)
    return answer
  }

  #lesson(position: number): string {
    const { users, urls } = this.scenario
    return `${urls === 'new' ? position : (position % users) % urls}`
  }

  #format(route: string, user: number): string {
    const { anonymous, headers = [] } = this.scenario
    const fields = [`Host: 127.0.0.1:${this.port}`, ...headers]
    if (!anonymous) fields.push(`X-User: ${user + 1}`)
    if (this.#cookies[user]) fields.push(`Cookie: ${this.#cookies[user]}`)
    return `GET ${route} HTTP/1.1\r\n${fields.join('\r\n')}\r\n\r\n`
  }
}

function decode({ head, body }: Answer): string {
  const encoding = head.match(/^content-encoding: (\w+)/im)?.[1]
  return String(encoding === 'br' ? brotliDecompressSync(body) : encoding ? gunzipSync(body) : body)
}
