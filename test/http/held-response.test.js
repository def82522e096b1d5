const { once } = require('node:events')
const { Readable } = require('node:stream')
const { gunzipSync } = require('node:zlib')
const compression = require('compression')
const express = require('express')
const { responseCache, session } = require('express-redis-kit')
const fc = require('fast-check')
const { connect, secret, startProxy, useRedis } = require('../support')
const { atEnd } = require('../support/cleanup')
const { PROTOCOLS } = require('../support/protocols')

const world = useRedis()

const changeSession = (req, _res, next) => {
  req.session.visited = true
  next()
}
const sessions = (redis) => [session({ ...world.common(redis), secret }), changeSession]
const pages = (redis) => [responseCache({ ...world.common(redis), ttl: '1m', scope: 'public' })]

/** Each holds every response: for a save, a store or a purge. */
const STACKS = [
  ['a session', 'GET', sessions],
  ['a response cache', 'GET', pages],
  ['a purge', 'POST', pages],
  ['a session and a response cache', 'GET', (redis) => [...sessions(redis), ...pages(redis)]],
  ['a session and a purge', 'POST', (redis) => [...sessions(redis), ...pages(redis)]],
  ['a purge and a session', 'POST', (redis) => [...pages(redis), ...sessions(redis)]],
]

const CALLS = {
  status: (res) => res.status(203),
  'error status': (res) => res.status(500),
  setHeader: (res) => res.setHeader('X-A', '1'),
  appendHeader: (res) => res.appendHeader('X-A', '2'),
  removeHeader: (res) => res.removeHeader('X-A'),
  writeHead: (res) => res.writeHead(200, { 'X-B': 'b' }),
  'writeHead with a bad header': (res) => res.writeHead(res.statusCode, { 'X-B': undefined }),
  flushHeaders: (res) => res.flushHeaders(),
  write: (res) => res.write('text'),
  'write bytes': (res, callback) => res.write(Buffer.from('bytes'), callback),
  'write hex': (res) => res.write('6869', 'hex'),
  'write a number': (res) => res.write(7),
  'write null': (res) => res.write(null),
  end: (res) => res.end(),
  'end with text': (res) => res.end('last'),
  'end with an object': (res) => res.end({}),
  json: (res) => res.json({ a: 1 }),
  redirect: (res) => res.redirect('/there'),
  'wait a tick': () => new Promise(process.nextTick),
}

/** Makes the calls, and logs all that a handler can see of each. */
async function play(calls, res, log) {
  res.on('error', ({ code }) => log.events.push(code))
  for (const name of [...calls, 'end']) {
    let result
    try {
      result = CALLS[name](res, (error) => error && log.events.push(`callback ${error.code}`))
    } catch ({ code }) {
      result = code
    }
    const { headersSent, writableEnded, finished, statusCode } = res
    const headers = [res.getHeader('X-A'), res.getHeader('X-B')].join()
    log.calls.push([
      name,
      result === res ? 'res' : `${result}`,
      { headersSent, writableEnded, finished, statusCode, headers },
    ])
    if (result instanceof Promise) await result
  }
}

/** Leaves out what the kit adds, and what depends on the time. */
function essence({ headers, ...answer }) {
  const { date, 'set-cookie': cookie, 'cache-status': cacheStatus, ...rest } = headers
  if (cookie && rest['cache-control'] === 'private') delete rest['cache-control']
  return { ...answer, headers: Object.fromEntries(Object.entries(rest)) }
}

describe.each(Object.keys(PROTOCOLS))('over %s', (protocol) => {
  let count = 0
  /** Resolves with a function that runs a handler behind `middleware`, and gives what the client got. */
  async function serve(middleware, method) {
    const app = PROTOCOLS[protocol].createApp()
    const handlers = new Map()
    app.use(...middleware, (req, res, next) => handlers.get(req.path)(res, next))
    const send = await PROTOCOLS[protocol].serve(app)
    return (handler, headers) => {
      handlers.set(`/${++count}`, handler)
      return send(`/${count}`, { method, headers }).answer
    }
  }

  describe.each(STACKS)('behind %s', (_, method, createStack) => {
    test('any sequence of calls gives the handler and the client what plain Express does', async () => {
      const [plain, held] = [await serve([], method), await serve(createStack(world.redis), method)]
      const run = async (app, calls) => {
        const log = { calls: [], events: [] }
        let closed = Promise.resolve()
        const answer = await app((res) => {
          closed = Promise.all([new Promise((resolve) => res.once('close', resolve)), play(calls, res, log)])
        })
        await closed
        // A writeHead that throws leaves Node's status message behind, even for another status.
        if (calls.includes('writeHead with a bad header')) answer.message = ''
        return { ...log, answer: essence(answer) }
      }
      const sequences = fc.array(fc.constantFrom(...Object.keys(CALLS)), { maxLength: 6 })
      const property = fc.asyncProperty(sequences, async (calls) => {
        const [expected, actual] = [await run(plain, calls), await run(held, calls)]
        // Over HTTP/2 a write after the end resets the stream, and how much the client got by then depends on timing.
        const isReset = protocol === 'HTTP/2' && expected.calls.some(([, result]) => result === 'false')
        expect(isReset ? actual.calls : actual).toEqual(isReset ? expected.calls : expected)
      })
      await fc.assert(property, { seed: 15, numRuns: Number(process.env.RUNS ?? 120) })
      expect(world.errors).toEqual([])
    })

    test.each([
      ['throws', () => JSON.parse('{')],
      ['sends again', (res) => res.json('again')],
      ['destroys the response later', (res) => setImmediate(() => res.destroy())],
    ])('the answer arrives over a slow link though the handler then %s', async (_, misbehave) => {
      const proxy = await startProxy(world.server)
      const app = await serve(createStack(await connect(proxy.url)), method)
      proxy.latency = 20
      const answer = await app((res) => misbehave(res.json('first')))
      expect(answer).toMatchObject({ status: 200, text: '"first"', complete: true })
    })

    test('a handler that fails halfway does not look complete to its client', async () => {
      const app = await serve(createStack(world.redis), method)
      const answer = await app((res) =>
        res.set('Content-Length', 9).write('part', () => res.destroy(new Error('down'))),
      )
      expect(answer.complete).toBe(false)
    })

    test.each([
      ['a bad status', (res) => res.writeHead(42)],
      ['a bad encoding', (res) => res.end('text', 'klingon')],
    ])('%s throws at once', async (_, call) => {
      const codes = []
      for (const middleware of [[], createStack(world.redis)]) {
        const app = await serve(middleware, method)
        await app((res) => {
          try {
            call(res)
          } catch ({ code }) {
            codes.push(code)
          }
          res.destroy()
        })
      }
      expect(codes).toEqual([expect.stringMatching(/^ERR_/), codes[0]])
    })

    test('compression in front still writes while the end is held', async () => {
      const proxy = await startProxy(world.server)
      const app = await serve([compression(), ...createStack(await connect(proxy.url))], method)
      proxy.latency = 10
      const pieces = Array(4).fill('x'.repeat(50_000))
      const handler = (res) => {
        const source = Readable.from(pieces).on('end', () => Object.assign(res.req.session ?? {}, { late: true }))
        source.on('data', () => setImmediate(res.flush)).pipe(res.type('text'))
      }
      const { text } = await app(handler, { 'accept-encoding': 'gzip' })
      expect(gunzipSync(Buffer.from(text, 'latin1')).length).toBe(200_000)
    })
  })
})

test('a server that closes lets a held response out', async () => {
  const app = express().use(sessions(world.redis), (_req, res) => {
    res.json('saved')
    server.close()
  })
  const server = app.listen(0, '127.0.0.1')
  atEnd(() => server.closeAllConnections())
  await once(server, 'listening')
  expect(await (await fetch(`http://127.0.0.1:${server.address().port}`)).json()).toBe('saved')
})
