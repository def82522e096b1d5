const { installOutbox } = require('express-redis-kit/postgres')
const { fromCondaForge } = require('../../scripts/binaries')
const { openPool, startPostgres } = require('../support')
const { withProgram } = require('../topologies/stand-ins')

withProgram('micromamba')('Postgres 18, where a generated column is virtual by default', () => {
  let pool
  beforeAll(async () => {
    pool = openPool((await startPostgres({ program: fromCondaForge('initdb', 'postgresql=18') })).url)
    await pool.query(`CREATE TABLE products (name text,
      slug text GENERATED ALWAYS AS (lower(name)), kept text GENERATED ALWAYS AS (lower(name)) STORED)`)
  }, 240_000)

  test('a virtual column in a tag is refused by name, and nothing is installed', async () => {
    await expect(installOutbox(pool, { products: ['products', 'product:{slug}'] })).rejects.toMatchObject({
      code: 'ERK_OUTBOX_SETUP',
      message: expect.stringMatching(/slug of table products is a virtual generated column.*STORED/),
    })
    expect((await pool.query("SELECT to_regclass('erk_outbox') AS found")).rows).toEqual([{ found: null }])
  })

  test('a stored one is recorded', async () => {
    await installOutbox(pool, { products: ['product:{kept}'] })
    await pool.query("INSERT INTO products VALUES ('Tea')")
    expect((await pool.query('SELECT tags FROM erk_outbox')).rows).toEqual([{ tags: ['product:tea'] }])
  })
})
