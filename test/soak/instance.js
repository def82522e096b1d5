const fs = require('node:fs')
const Module = require('node:module')
const path = require('node:path')
const { BUGS } = require('./bugs')

/** Makes this process load the kit with one line changed. */
function plant([file, right, wrong]) {
  const target = path.join(path.dirname(require.resolve('express-redis-kit')), file)
  const source = fs.readFileSync(target, 'utf8')
  if (!source.includes(right)) throw new Error(`${file} no longer holds the line that the bug replaces`)
  const load = Module._extensions['.js']
  Module._extensions['.js'] = (module, name) =>
    name === target ? module._compile(source.replace(right, wrong), name) : load(module, name)
}

/** At their real sizes the kit's tables would take millions of operations to fill, and would hide a leak until then. */
function shrinkTables() {
  const { LRUCache } = require('lru-cache')
  class Small extends LRUCache {
    constructor({ max, maxSize, ...options }) {
      super({
        ...options,
        ...(max && { max: Math.ceil(max / 50) }),
        ...(maxSize && { maxSize: Math.ceil(maxSize / 50) }),
      })
    }
  }
  require.cache[require.resolve('lru-cache')].exports = { LRUCache: Small }
}

function soakApp({ place, bug }) {
  shrinkTables()
  if (bug) plant(BUGS[bug])
  require('node:v8').setFlagsFromString('--expose-gc')
  const collectGarbage = require('node:vm').runInNewContext('gc')
  const { clock, kitApp } = require('../support/kit-app')
  const failures = []
  const redis = require('express-redis-kit').createRedis(place)
  return kitApp({ redis, timeout: 300, onError: () => failures.push(clock()) })
    .get('/failures', (_req, res) => res.json({ times: failures.splice(0) }))
    .get('/heap', (_req, res) => {
      collectGarbage()
      res.json({ bytes: process.memoryUsage().heapUsed })
    })
    .post('/stall', (_req, res) => {
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 450)
      res.json({})
    })
}

module.exports = { soakApp }
