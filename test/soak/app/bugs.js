// Bugs that the checker must catch, each by its `rule`. `plant` takes the kit, and returns the exports that it replaces with faulty ones.

/** `createCache`, where `replace(cache)` returns the methods to put in place of the cache's own. */
const withCacheMethods = (kit, replace) => ({
  createCache(options) {
    const cache = kit.createCache(options)
    return Object.assign(cache, replace({ ...cache }))
  },
})

/** `session`, where `replace(req.session)` returns the methods to put in place of the session's own. */
const withSessionMethods = (kit, replace) => ({
  session(options) {
    const sessions = kit.session(options)
    const replacing = (req, res, next) =>
      sessions(req, res, (error) => {
        for (const [name, value] of Object.entries(error ? {} : replace(req.session)))
          Object.defineProperty(req.session, name, { value })
        next(error)
      })
    return Object.assign(replacing, sessions)
  },
})

/** Changes the kit's insides, for a bug that no wrapper can imitate. */
function patch(file, change) {
  change(require(`../../../dist/${file}`))
  return {}
}

/** Deletions that `isForgotten` picks by their first key are never repeated. */
const withoutRepeats = (isForgotten) =>
  patch('redis/deletions', ({ Deletions: { prototype } }) => {
    const { run } = prototype
    const nothing = async () => {}
    prototype.run = function (deleter, keys, deletion, repeat) {
      return run.call(this, deleter, keys, deletion, isForgotten(keys[0]) ? nothing : repeat)
    }
  })

const isOfCache = (key) => /^erk:c/.test(key)

const BUGS = {
  // An instance trusts a cookie that it has seen signed in.
  'trusted cookie': {
    rule: 1,
    plant: (kit) => ({
      session(options) {
        const sessions = kit.session(options)
        const users = new Map()
        const trusting = (req, res, next) =>
          sessions(req, res, (error) => {
            const { cookie } = req.headers
            if (error || !cookie) return next(error)
            if (req.session.userId) users.set(cookie, req.session.userId)
            else if (users.has(cookie)) req.session.userId = users.get(cookie)
            next()
          })
        return Object.assign(trusting, sessions)
      },
    }),
  },

  // One unit too many fits.
  'generous limit': {
    rule: 2,
    plant: (kit) => ({
      rateLimit: (options) => kit.rateLimit(options.limit ? { ...options, limit: options.limit + 1 } : options),
    }),
  },

  // An invalidation misses a key whose load is under way.
  'missed load': {
    rule: 3,
    plant: (kit) =>
      withCacheMethods(kit, ({ getOrLoad, invalidate }) => {
        const loading = new Set()
        const watched = (key, loader) => () => {
          loading.add(key)
          return loader().finally(() => loading.delete(key))
        }
        return {
          getOrLoad: (key, loader, options) => getOrLoad(key, watched(key, loader), options),
          invalidate: async (key) => loading.has(key) || invalidate(key),
        }
      }),
  },

  // Each instance runs a load of its own for a key that is new to it.
  'own load': {
    rule: 4,
    plant: (kit) =>
      withCacheMethods(kit, ({ getOrLoad }) => {
        const seen = new Set()
        return {
          getOrLoad(key, loader, options) {
            // A page that is made from such a load would break rule 3 first.
            if (seen.has(key) || key.endsWith('-source')) return getOrLoad(key, loader, options)
            seen.add(key)
            return loader()
          },
        }
      }),
  },

  // Sessions and limits wait for Redis far beyond their timeout.
  'long wait': {
    rule: 5,
    plant: (kit) => ({
      session: (options) => kit.session({ ...options, timeout: '1m' }),
      rateLimit: (options) => kit.rateLimit({ ...options, timeout: '1m' }),
    }),
  },

  // A limit takes a Redis that is slow to reach for one that is down.
  'short wait': {
    rule: 6,
    plant: (kit) => ({
      rateLimit: (options) => kit.rateLimit(options.name === 'stacked' ? { ...options, timeout: 2 } : options),
    }),
  },

  // `rotate` sends the cookie again, with the old id.
  'idle rotate': {
    rule: 1,
    plant: (kit) =>
      withSessionMethods(kit, ({ cookie }) => ({ rotate: async () => Object.assign(cookie, { maxAge: 7_200_000 }) })),
  },

  'idle logoutBy': {
    rule: 1,
    plant: (kit) => ({ session: (options) => Object.assign(kit.session(options), { logoutBy: async () => 0 }) }),
  },

  'forgotten logout': { rule: 1, plant: () => withoutRepeats((key) => !isOfCache(key)) },

  'forgotten invalidation': { rule: 3, plant: () => withoutRepeats(isOfCache) },

  // A page does not learn which values its handler has used.
  'untraced value': {
    rule: 3,
    plant: () =>
      patch('response-cache/load', ({ PageLoad: { prototype } }) => {
        const { storePage } = prototype
        prototype.storePage = function (content) {
          return storePage.call(this, content, [])
        }
      }),
  },

  // On a client of its own, a cache does not know that sessions need the same memory.
  'selfish cache': {
    rule: 6,
    plant: (kit) => ({ createCache: (options) => kit.createCache({ ...options, redis: options.redis.duplicate() }) }),
  },

  // A page without a scope is taken for public.
  'ignored header': {
    rule: 7,
    plant: (kit) => ({ responseCache: (options) => kit.responseCache({ scope: 'public', ...options }) }),
  },

  // All users have one scope.
  'shared scope': {
    rule: 7,
    plant: (kit) => ({
      responseCache: (options) =>
        kit.responseCache(options.scope ? { ...options, scope: (req) => options.scope(req) && 'all' } : options),
    }),
  },

  // `update` is a plain write.
  'lost update': {
    rule: 8,
    plant: (kit) => withSessionMethods(kit, (session) => ({ update: async (change) => change(session) })),
  },

  // The cache does not notice that a client has left.
  'unseen hang-up': {
    rule: 8,
    plant() {
      patch('http/runtime', (runtime) => Object.assign(runtime, { isDisconnected: () => false, getTransport() {} }))
      return patch('response-cache/recorder', ({ Recorder }) => Object.assign(Recorder.prototype, { onHangUp() {} }))
    },
  },
}

module.exports = { BUGS }
