const { setTimeout: sleep } = require('node:timers/promises')
const { CuttableProxy } = require('../../dist/testing/proxy')
const { atEnd } = require('./cleanup')

/** Writes to `to` at the current rate, in order. It stops reading `from` meanwhile, as a full link would. */
function throttled(from, to, rate) {
  const chunks = []
  const throttle = {
    busy: false,
    async write(chunk) {
      chunks.push(chunk)
      if (throttle.busy) return
      throttle.busy = true
      from.pause()
      while (chunks.length) {
        const startedAt = performance.now()
        if (rate()) await sleep(Math.min(10, (1000 * chunks[0].length) / rate()))
        const next = chunks.shift()
        const size = Math.ceil((rate() * (performance.now() - startedAt)) / 1000) || next.length
        to.write(next.subarray(0, size))
        if (size < next.length) chunks.unshift(next.subarray(size))
      }
      throttle.busy = false
      from.resume()
    },
  }
  return throttle
}

/** The testing kit's proxy, before a server that the test started. It injects more faults, and counts round trips. */
async function startProxy(target) {
  const clients = new Set()
  const held = { requests: undefined, replies: undefined }
  let mode = 'pass'

  const relay = (from, to, direction) => {
    const throttle = throttled(from, to, () => proxy.bytesPerSecond)
    const delayed = []
    // Each timer forwards the oldest chunk, so that bytes stay in order when the latency changes.
    const delay = (forward) => {
      delayed.push(forward)
      setTimeout(() => delayed.shift()(), proxy.latency)
    }
    from.on('close', () => to.destroy())
    from.on('data', (chunk) => {
      if (direction === 'requests') proxy.sent.push(chunk)
      if (mode === 'swallow') return
      if (mode === 'lose reply' && direction === 'replies') return proxy.dropConnections()
      const forward = () => (proxy.bytesPerSecond || throttle.busy ? throttle.write(chunk) : to.write(chunk))
      if (held[direction]) held[direction].push(forward)
      else if ((proxy.latency || delayed.length) && direction === 'replies') delay(forward)
      else forward()
    })
  }
  const link = new CuttableProxy({ host: '127.0.0.1', port: target.port }, (client, upstream) => {
    clients.add(client.on('close', () => clients.delete(client)))
    relay(client, upstream, 'requests')
    relay(upstream, client, 'replies')
  })
  const port = await link.listen()

  const proxy = {
    host: '127.0.0.1',
    port,
    url: target.url.replace(`:${target.port}`, `:${port}`),
    connections: clients,
    /** Every write that clients made. Empty it, act, and its length is the number of round trips. */
    sent: [],
    /** Milliseconds by which each reply is late. */
    latency: 0,
    /** The bandwidth of each connection in each direction. 0 sets no limit. */
    bytesPerSecond: 0,
    /** Holds back `'requests'` or `'replies'` until `restore`. Returns the list of what is held, to wait on. */
    hold(direction) {
      held[direction] ??= []
      return held[direction]
    },
    /** Leads new connections to another server. */
    leadTo: ({ port }) => Object.assign(link.target, { port }),
    /** Drops all connections and refuses new ones. */
    cut: () => link.cut(),
    /** Discards all traffic, and closes nothing. */
    swallow() {
      mode = 'swallow'
    },
    /** Lets the next command run, and drops the connection in place of its reply. */
    loseNextReply() {
      mode = 'lose reply'
    },
    dropConnections() {
      if (mode === 'lose reply') mode = 'pass'
      for (const client of clients) client.destroy()
    },
    restore() {
      mode = 'pass'
      link.isCut = false
      proxy.latency = proxy.bytesPerSecond = 0
      for (const direction of ['requests', 'replies']) {
        for (const forward of held[direction] ?? []) forward()
        held[direction] = undefined
      }
    },
  }
  atEnd(() => link.close())
  return proxy
}

module.exports = { startProxy }
