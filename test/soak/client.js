const { connect } = require('node:net')
const { Pool } = require('undici')
const { atEnd } = require('../support')
const { clock } = require('../support/kit-app')
const { GIVE_UP_MS, openChannel } = require('./channel')

function poolFor(instance) {
  if (!instance.pool) {
    instance.pool = new Pool(instance.url, {
      headersTimeout: GIVE_UP_MS,
      bodyTimeout: GIVE_UP_MS,
      keepAliveTimeout: 600_000,
    })
    atEnd(() => instance.pool.destroy())
  }
  return instance.pool
}

function findCookie(rawHeaders) {
  const index = rawHeaders.findIndex((name) => name.length === 10 && `${name}`.toLowerCase() === 'set-cookie')
  return index < 0 ? undefined : `${rawHeaders[index + 1]}`.split(';')[0]
}

function parseBody(chunks) {
  const text = `${chunks.length === 1 ? chunks[0] : Buffer.concat(chunks)}`
  if (!text.startsWith('{')) return text
  const body = JSON.parse(text)
  if (body.padding) body.padding = body.padding.length
  return body
}

/**
 * Resolves with status 0 if the instance dies or gives no answer. It uses undici's lowest level, since a stream for
 * each response would cost as much CPU as the app does.
 */
function call(instance, method, path, headers = []) {
  return new Promise((resolve) => {
    const answer = { status: 0, body: undefined, cookie: undefined }
    const chunks = []
    poolFor(instance).dispatch(
      { method, path, headers: ['host', 'app', ...headers] },
      {
        onConnect() {},
        onHeaders(status, rawHeaders) {
          answer.status = status
          answer.cookie = findCookie(rawHeaders)
        },
        onData: (chunk) => chunks.push(chunk),
        onComplete() {
          answer.body = parseBody(chunks)
          resolve(answer)
        },
        onError: () => resolve({ status: 0 }),
      },
    )
  })
}

/** Leaves at the first byte of the answer, or when its patience ends. */
function hangUp(instance, operation) {
  const { hostname, port } = new URL(instance.url)
  const socket = connect(Number(port), hostname)
  const leave = () => socket.destroy()
  socket.on('data', leave).on('error', leave).setTimeout(operation.patienceMs, leave)
  socket.write(`${operation.request} HTTP/1.1\r\nhost: app\r\n\r\n`)
  return new Promise((resolve) =>
    socket.on('close', () => resolve(Object.assign(operation, { end: clock(), status: 499 }))),
  )
}

async function performRequest(instance, operation) {
  const [method, path] = operation.request.split(' ')
  const { status, body, cookie } = await call(
    instance,
    method,
    path,
    operation.signIn?.credentials ?? operation.headers,
  )
  operation.end = clock()
  operation.status = status
  operation.body = body
  const givesId = operation.type === 'sign-in' || (operation.rotates && body?.user)
  if (givesId && status === 200 && (body.token || cookie))
    operation.credentials = body?.token ? ['authorization', `Bearer ${body.token}`] : ['cookie', cookie]
  return operation
}

/** Sends a planned operation, and adds to it what the history needs: its instance, its times and its answer. */
function perform(instance, operation) {
  operation.instance = instance.child.pid
  operation.start = clock()
  if (operation.type === 'hang-up') return hangUp(instance, operation)
  if (operation.request) return performRequest(instance, operation)
  instance.channel ??= openChannel(instance)
  return instance.channel(operation)
}

module.exports = { call, perform }
