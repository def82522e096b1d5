const express = require('express')
const { openSchool } = require('../../build/school/school')
const { tour } = require('../../build/school/tour/controls')
const { atEnd, connect, listen, openPool, startPostgres, startRedis } = require('../support')

/** The demo on servers of its own. Each call of `instance` is one more app on them, reached through `link` if given. */
async function startSchool() {
  const [redisServer, postgres] = await Promise.all([startRedis(), startPostgres()])
  const instance = async (link = redisServer) => {
    const [redis, pool] = [await connect(link.url), openPool(postgres.url)]
    const controls = tour(redis, pool, redisServer.url)
    const school = await openSchool(redis, pool, 'a secret that only the tests know')
    atEnd(school.close)
    return listen(express().set('trust proxy', 'loopback').use(controls, school.router))
  }
  const sql = openPool(postgres.url)
  /** Runs `work` while another transaction keeps everyone out of `tables`. */
  const whileLocked = async (tables, work) => {
    const client = await sql.connect()
    await client.query(`BEGIN; LOCK ${tables}`)
    try {
      await work()
    } finally {
      await client.query('COMMIT')
      client.release()
    }
  }
  return { instance, redisServer, sql, whileLocked }
}

module.exports = { startSchool }
