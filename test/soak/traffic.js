const { once } = require('node:events')
const http = require('node:http')
const { text } = require('node:stream/consumers')
const { ALGORITHMS, clock } = require('../support/kit-app')

const agent = new http.Agent({ keepAlive: true })

/** Resolves with status 0 if the instance dies or gives no answer in 15 s. */
async function call({ url }, method, path, cookie) {
  try {
    const headers = { host: 'app', ...(cookie && { cookie }) }
    const request = http.request(url + path, { agent, method, headers, timeout: 15_000 })
    request.on('timeout', () => request.destroy()).on('error', () => {})
    const [response] = await once(request.end(), 'response')
    const body = await text(response)
    return {
      status: response.statusCode,
      body: body.startsWith('{') ? JSON.parse(body) : body,
      cookie: response.headers['set-cookie']?.[0].split(';')[0],
    }
  } catch {
    return { status: 0 }
  }
}

/** Returns the function that performs one random operation of a round. Few names are used, so that they collide. */
function traffic(random, round, instances) {
  const name = (count) => `${round}-${random.below(count)}`
  const signIns = []
  const wait = () => `wait=${random.pick([0, 1, 5, 20])}`
  const kinds = ['value', 'late', 'local', 'page']

  const signIn = (user = name(12)) => ({ type: 'sign-in', user, request: `POST /sign-in/${user}` })
  const withSession = (type, request) => () =>
    signIns.length ? { type, request, signIn: random.pick(signIns.slice(-20)) } : signIn()
  const choices = [
    [4, signIn],
    [20, withSession('read', 'GET /me')],
    [10, () => withSession('read', `POST /note?${wait()}`)()],
    [1, withSession('logout', 'POST /logout')],
    [1, (user = name(12)) => ({ type: 'logout-all', user, request: `POST /logout-all/${user}` })],
    [
      24,
      () => {
        const check = { name: random.pick([...ALGORITHMS, 'stacked']), key: name(4), cost: random.pick([1, 1, 2, 5]) }
        return { type: 'limit', ...check, request: `GET /limit/${check.name}/${check.key}?cost=${check.cost}` }
      },
    ],
    [
      37,
      () => {
        const [kind, key] = [random.pick(kinds), name(8)]
        // A page's query is part of its key.
        return { type: 'get', kind, key, request: `GET /cached/${kind}/${key}?${kind === 'page' ? 'wait=5' : wait()}` }
      },
    ],
    [
      3,
      () => {
        const [kind, key] = [random.pick(kinds), name(5)]
        const means = random.below(100) === 0 ? 'clear' : random.pick(['key', 'tag'])
        return { type: 'invalidate', kind, key, means, request: `POST /invalidate/${kind}/${key}/by/${means}` }
      },
    ],
  ].flatMap(([weight, choose]) => Array(weight).fill(choose))

  return async () => {
    const planned = random.pick(choices)()
    const instance = random.pick(instances)
    const start = clock()
    const answer = await call(instance, ...planned.request.split(' '), planned.signIn?.cookie)
    const operation = { ...planned, ...answer, instance: instance.child.pid, start, end: clock() }
    if (operation.type === 'sign-in' && operation.status === 200) signIns.push(operation)
    return operation
  }
}

module.exports = { agent, call, traffic }
