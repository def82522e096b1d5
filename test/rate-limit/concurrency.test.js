const { once } = require('node:events')
const http = require('node:http')
const { Readable } = require('node:stream')
const { setTimeout: sleep } = require('node:timers/promises')
const express = require('express')
const fc = require('fast-check')
const request = require('supertest')
const { concurrencyLimit, createSemaphore, responseCache } = require('express-redis-kit')
const { acquireScript, releaseScript, renewScript } = require('../../dist/rate-limit/concurrency/slot-scripts')
const {
  connect,
  countCommands,
  gate,
  listen,
  repeat,
  startInstance,
  startProxy,
  times,
  until,
  useLimiters,
} = require('../support')
const { evalAt } = require('./clock')

const kit = useLimiters()
const semaphoreOf = (options) => createSemaphore(kit.options({ name: 'jobs', limit: 1, ...options }))
const countOf = async (kind) => {
  const [key] = await kit.redis.keys('erk:rs1:*')
  return key ? (await kit.redis.zrange(key, 0, -1)).filter((member) => member[0] === kind).length : 0
}
const outcomeOf = (semaphore, key = 'a') => semaphore.run(key, () => 'ran').catch(({ code }) => code)

/** Takes a slot, and resolves with the function that ends its work. */
async function hold(semaphore) {
  const work = gate()
  const running = semaphore.run('a', work.pass)
  await Promise.race([work.reached, running])
  return () => {
    work.open()
    return running
  }
}

test('the scripts answer as a model of slots, a queue and leases does', async () => {
  const step = fc.record({
    action: fc.constantFrom('acquire', 'acquire', 'acquire', 'release', 'renew'),
    id: fc.nat(6).map(String),
    pause: fc.oneof({ arbitrary: fc.nat(300), weight: 6 }, fc.constantFrom(2500, 5000)),
  })
  const scenario = [fc.integer({ min: 1, max: 3 }), fc.nat(3), fc.array(step, { minLength: 30, maxLength: 50 })]
  const property = fc.asyncProperty(...scenario, async (limit, maxQueue, steps) => {
    // Each maps an id to the end of its lease. The queue is in its Map's order.
    const [holders, queue] = [new Map(), new Map()]
    let time = 1_800_000_000_000
    const call = async (script, ...args) =>
      (await evalAt(kit.redis, 'key', time, script, { keys: ['key'], args })).reply
    const acquire = (id) => {
      if (holders.get(id) > time) return -1
      const isNew = !queue.has(id)
      queue.set(id, time + 5000)
      for (const map of [holders, queue]) for (const [other, end] of map) if (end <= time) map.delete(other)
      const ahead = [...queue.keys()].indexOf(id) - Math.max(0, limit - holders.size)
      if (ahead >= 0 && (!isNew || ahead < maxQueue)) return ahead
      queue.delete(id)
      if (ahead < 0) holders.set(id, time + 5000)
      return ahead < 0 ? ahead : null
    }
    await kit.redis.del('key')
    for (const { action, id, pause } of steps) {
      time += pause
      if (action === 'acquire') expect(await call(acquireScript, id, limit, maxQueue)).toBe(acquire(id))
      if (action === 'renew' && holders.has(id)) {
        holders.set(id, time + 5000)
        await call(renewScript, id)
      }
      if (action === 'release') {
        for (const map of [holders, queue]) map.delete(id)
        await call(releaseScript, id)
      }
    }
  })
  await fc.assert(property, { seed: 4, numRuns: 100 })
})

describe('createSemaphore', () => {
  test('runs at most the limit at once across instances, over a slow link too, and leaves nothing behind', async () => {
    const proxy = Object.assign(await startProxy(kit.server), { latency: 10 })
    const clients = [kit.redis, await connect(kit.server.url), await connect(proxy.url)]
    const semaphores = clients.map((redis) => semaphoreOf({ redis, limit: 3, wait: '30s' }))
    let [running, most] = [0, 0]
    const results = await times(30, (index) =>
      semaphores[index % 3].run('a', async () => {
        most = Math.max(most, ++running)
        await until(() => most >= 3)
        await sleep(5)
        running--
        return index
      }),
    )
    expect([most, results, await kit.redis.dbsize(), kit.errors]).toEqual([3, [...Array(30).keys()], 0, []])
  })

  test('refuses at once without `wait`, for that key only, and frees the slot of work that throws', async () => {
    const semaphore = semaphoreOf()
    const end = await hold(semaphore)
    expect([await outcomeOf(semaphore), await outcomeOf(semaphore, 'b')]).toEqual(['ERK_NO_SLOT', 'ran'])
    await end()
    await expect(semaphore.run('a', () => Promise.reject(new Error('broken')))).rejects.toThrow('broken')
    expect(await outcomeOf(semaphore)).toBe('ran')
  })

  test('serves a bounded queue in order, across instances', async () => {
    const semaphores = await times(2, async () =>
      semaphoreOf({ redis: await connect(kit.server.url), wait: '30s', maxQueue: 5 }),
    )
    const end = await hold(semaphores[0])
    const order = []
    const waiters = await repeat(5, async (index) => {
      const running = semaphores[index % 2].run('a', () => order.push(index))
      await until(async () => (await countOf('q')) === index + 1)
      return { running }
    })
    expect(await outcomeOf(semaphores[1])).toBe('ERK_NO_SLOT')
    await Promise.all([end(), ...waiters.map(({ running }) => running)])
    expect(order).toEqual([0, 1, 2, 3, 4])
  })

  test('a caller whose wait runs out leaves the queue', async () => {
    const end = await hold(semaphoreOf())
    expect([await outcomeOf(semaphoreOf({ wait: 50 })), await countOf('q')]).toEqual(['ERK_NO_SLOT', 0])
    await end()
  })

  test('frees a slot after maxHold, and says so', async () => {
    const end = await hold(semaphoreOf({ maxHold: 50 }))
    expect([await outcomeOf(semaphoreOf({ wait: '20s' })), kit.codes()]).toEqual(['ran', ['ERK_SLOT_LOST']])
    await end()
  })

  test('frees the slot of a process that died, and keeps that of long work', async () => {
    const createApp = ({ url }) => {
      const { concurrencyLimit, createRedis } = require('express-redis-kit')
      const options = { redis: createRedis(url), timeout: '10s', name: 'jobs', limit: 2, keyGenerator: () => 'a' }
      return require('express')().use(concurrencyLimit(options), (_req, res) => res.flushHeaders())
    }
    const end = await hold(semaphoreOf({ limit: 2 }))
    const instance = await startInstance(createApp, { url: kit.server.url })
    await fetch(instance.url)
    await instance.kill()
    expect(await outcomeOf(semaphoreOf({ limit: 2 }))).toBe('ERK_NO_SLOT')
    expect(await semaphoreOf({ limit: 2, wait: '20s' }).run('a', () => countOf('h'))).toBe(2)
    await end()
  })

  test.each([
    ['local', ['ERK_NO_SLOT', 'ran']],
    ['allow', ['ran', 'ran']],
    ['deny', ['ERK_REDIS_UNAVAILABLE', 'ERK_REDIS_UNAVAILABLE']],
  ])('with onOutage %s and a slot held from before, an outage gives %j', async (onOutage, expected) => {
    const proxy = await startProxy(kit.server)
    const semaphore = semaphoreOf({ redis: await connect(proxy.url), onOutage })
    const end = await hold(semaphore)
    proxy.cut()
    const during = await outcomeOf(semaphore)
    await end()
    expect([during, await outcomeOf(semaphore)]).toEqual(expected)
    expect(kit.codes()).toContain('ERK_REDIS_UNAVAILABLE')
  })

  describe('aborts the signal of work whose slot is lost', () => {
    const untilLost = (semaphore, lose) =>
      semaphore.run('a', async (signal) => {
        expect(signal.aborted).toBe(false)
        await Promise.all([once(signal, 'abort'), lose?.()])
        return signal.reason.code
      })

    test('after maxHold', async () => {
      expect(await untilLost(semaphoreOf({ maxHold: 50 }))).toBe('ERK_SLOT_LOST')
    })

    test('when Redis has lost it', async () => {
      expect(await untilLost(semaphoreOf(), () => kit.redis.flushall())).toBe('ERK_SLOT_LOST')
    })

    test('when its lease cannot be renewed', async () => {
      const proxy = await startProxy(kit.server)
      expect(await untilLost(semaphoreOf({ redis: await connect(proxy.url) }), proxy.cut)).toBe('ERK_SLOT_LOST')
    })

    test('and of no other', async () => {
      expect((await semaphoreOf().run('a', (signal) => sleep(1200, signal))).aborted).toBe(false)
    })
  })

  test.each(['local', 'allow'])('quit gives up slots and places, and runs no queued job under %s', async (onOutage) => {
    const redis = await connect(kit.server.url)
    const [semaphore, job] = [semaphoreOf({ redis, onOutage, limit: 2, wait: '1m' }), jest.fn()]
    const end = await hold(semaphoreOf({ limit: 2 }))
    const holding = semaphore.run('a', (signal) => once(signal, 'abort').then(() => 'aborted'))
    await until(async () => (await countOf('h')) === 2)
    const waiting = times(3, () => semaphore.run('a', job).catch(({ code }) => code))
    await until(async () => (await countOf('q')) === 3)
    await redis.quit()
    expect([await countOf('h'), await countOf('q'), await countOf('w')]).toEqual([1, 0, 0])
    expect([await holding, await waiting]).toEqual(['aborted', Array(3).fill('ERK_REDIS_CLOSED')])
    expect([await outcomeOf(semaphore), job.mock.calls, kit.errors]).toEqual(['ERK_REDIS_CLOSED', [], []])
    await end()
  })

  test('a long queue that stands still asks Redis seldom', async () => {
    const semaphore = semaphoreOf({ wait: '1m' })
    const end = await hold(semaphore)
    const waiting = times(50, () => outcomeOf(semaphore))
    await until(async () => (await countOf('q')) === 50)
    const startedAt = Date.now()
    const { zcount } = await countCommands(kit.redis, () => sleep(500))
    // Each attempt counts twice. The first waiter has its quick start, and the others ask four times a second.
    expect(zcount / 2).toBeLessThan(60 + ((Date.now() - startedAt) / 250 + 1) * 65)
    await Promise.all([end(), waiting])
  })

  test('takes 0 and Infinity, and refuses bad input by name', async () => {
    expect(await times(2, (index) => outcomeOf(semaphoreOf({ limit: [0, Infinity][index] })))).toEqual([
      'ERK_NO_SLOT',
      'ran',
    ])
    for (const name of ['limit', 'wait', 'maxQueue', 'maxHold', 'onOutage'])
      expect(() => semaphoreOf({ [name]: -1 })).toThrow(`createSemaphore() option ${name} `)
    await expect(semaphoreOf().run(undefined, () => {})).rejects.toThrow('key must be')
    await expect(semaphoreOf().run('a')).rejects.toThrow('work must be a function')
  })
})

describe('concurrencyLimit', () => {
  /** `/slow` runs `handler`, and any other path answers at once. */
  async function serve(options, handler) {
    const app = express().use(concurrencyLimit(kit.options({ limit: 1, ...options })))
    const url = await listen(app.get('/slow', handler).use((_req, res) => res.end()))
    const start = () =>
      http.get(`${url}/slow`, (response) => response.on('error', () => {}).resume()).on('error', () => {})
    return { get: () => request(url).get('/'), start }
  }

  test.each(['closes', 'resets'])(
    'holds the slot of a client that %s its connection before the head, until the work ends',
    async (how) => {
      const [work, closed] = [gate(), gate()]
      const { get, start } = await serve({}, async (_req, res) => {
        res.once('close', closed.pass)
        await work.pass()
        res.end()
      })
      const client = start()
      await work.reached
      if (how === 'resets') client.socket.resetAndDestroy()
      else client.destroy()
      await closed.reached
      expect(await get()).toMatchObject({ status: 429, headers: { 'retry-after': '1' } })
      work.open()
      await until(async () => (await get()).status === 200)
    },
  )

  test("has freed the slot by the time of the client's next request", async () => {
    const proxy = Object.assign(await startProxy(kit.server), { latency: 20 })
    const { get } = await serve({ redis: await connect(proxy.url), limit: async () => 1 }, () => {})
    expect(await repeat(3, async () => [(await get()).status, await countOf('h')])).toEqual(Array(3).fill([200, 0]))
  })

  test.each([
    ['throws', () => Promise.reject(new Error('broken'))],
    ['throws in the middle of its answer', (res) => res.write('a') && Promise.reject(new Error('broken'))],
    ['destroys the socket', (res) => res.socket.destroy()],
    ['streams events to a client that hangs up', (res, client) => res.write('a', () => client.destroy())],
    ['sends the head to a client that hangs up', (res, client) => client.destroy(res.flushHeaders())],
    [
      'begins its answer after the client has left',
      (res, client) => client.destroy() && res.once('close', () => res.write('a')),
    ],
    ['destroys the response', (res) => res.destroy(new Error('broken'))],
    ['pipes to a client that hangs up', (res, client) => new Readable({ read: () => client.destroy() }).pipe(res)],
  ])('frees the slot of a handler that %s', async (_, act) => {
    const work = gate()
    const { get, start } = await serve({}, (_req, res, next) =>
      work
        .pass()
        .then(() => act(res, client))
        .catch(next),
    )
    const client = start()
    await work.reached
    work.open()
    expect(await until(async () => (await get()).status === 200)).toBe(true)
  })

  test('a waiting client that hangs up leaves the queue, and its handler never runs', async () => {
    const work = gate()
    const handler = jest.fn((_req, res) => work.pass().then(() => res.end()))
    const { get, start } = await serve({ wait: '30s' }, handler)
    start()
    await work.reached
    const impatient = start()
    await until(() => countOf('q'))
    impatient.destroy()
    await until(async () => (await countOf('q')) === 0)
    work.open()
    expect([(await get()).status, handler.mock.calls.length]).toEqual([200, 1])
  })

  test('a client that hangs up in a later queue gives back the slot that it holds', async () => {
    const work = gate()
    const later = concurrencyLimit(kit.options({ limit: 1, wait: '30s' }))
    const { get, start } = await serve({ limit: 2 }, [later, (_req, res) => work.pass().then(() => res.end())])
    start()
    await work.reached
    const impatient = start()
    await until(async () => (await get()).status === 429)
    impatient.destroy()
    expect(await until(async () => (await get()).status === 200)).toBe(true)
    work.open()
  })

  test('clients that hang up while they wait in responseCache give their slots back', async () => {
    const work = gate()
    const cache = responseCache({ ...kit.common(kit.redis), ttl: '1m', scope: 'public' })
    const { start } = await serve({ limit: 3 }, [cache, (_req, res) => work.pass().then(() => res.end('page'))])
    start()
    await work.reached
    const impatient = [start(), start()]
    await until(async () => (await countOf('h')) === 3)
    for (const client of impatient) client.destroy()
    work.open()
    expect(await until(async () => (await countOf('h')) === 0)).toBe(true)
  })

  test('answers with `handler` or `message`, skips, and gives 503 in an outage that denies', async () => {
    const proxy = await startProxy(kit.server)
    const redis = await connect(proxy.url)
    proxy.cut()
    const cases = [
      { limit: 0, statusCode: 403, message: () => 'busy' },
      { limit: 0, handler: (_req, res) => res.sendStatus(418) },
      { limit: 0, skip: () => true },
      { redis, onOutage: 'deny' },
    ]
    const answers = await repeat(4, async (index) => (await (await serve(cases[index], () => {})).get()).status)
    expect(answers).toEqual([403, 418, 200, 503])
  })
})
