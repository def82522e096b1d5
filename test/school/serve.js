const express = require('express')
const { openSchool } = require('../../build/school/school')
const { tour } = require('../../build/school/tour/controls')
const { atEnd, connect, listen, openPool, startPostgres, startRedis } = require('../support')

/** The demo on servers of its own. Each call of `instance` is one more app on them. */
async function startSchool() {
  const [redisServer, postgres] = await Promise.all([startRedis(), startPostgres()])
  const instance = async () => {
    const [redis, pool] = [await connect(redisServer.url), openPool(postgres.url)]
    const school = await openSchool(redis, pool, 'a secret that only the tests know')
    atEnd(school.close)
    return listen(express().use(tour(redis, pool), school.router))
  }
  return { instance, sql: openPool(postgres.url) }
}

module.exports = { startSchool }
