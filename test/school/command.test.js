const { execFile, spawn } = require('node:child_process')
const { once } = require('node:events')
const fs = require('node:fs')
const { promisify } = require('node:util')
const request = require('supertest')
const { atEnd, copyOfCheckout, emptyFolder, until } = require('../support')

test('the commands that `npm start` prints work against its throwaway Redis', async () => {
  const cwd = await copyOfCheckout('node_modules', '.servers')
  const env = { ...process.env, PORT: '0', REDIS_URL: '', DATABASE_URL: '' }
  const demo = spawn(process.execPath, ['scripts/start.js'], { cwd, env, stdio: ['ignore', 'pipe', 'inherit'] })
  const closed = once(demo, 'close')
  atEnd(() => demo.kill() && closed)
  let output = ''
  demo.stdout.on('data', (chunk) => {
    output += chunk
  })
  const [url] = await until(() => output.match(/http:\S+(?=\/ )/), 90_000)
  const { link } = (await request(url).post('/magic-link').send({ email: 'ada@example.com' }).expect(200)).body
  await request(url).get(link).set('User-Agent', 'Lynx').expect(302)

  expect(fs.statSync(`${cwd}/dist/cli/main.js`).mode & 0o111).toBe(0o111)
  // Offline, npx can find the command only in the checkout.
  const options = { cwd, env: { ...env, npm_config_offline: 'true', npm_config_cache: emptyFolder() } }
  const outputs = []
  for (const line of output.match(/(?<=npx ).*/g)) {
    outputs.push((await promisify(execFile)('npx', line.split(' '), options)).stdout)
  }
  expect(outputs).toEqual([/Redis is up/, /127\.0\.0\.1/, /Lynx/].map((pattern) => expect.stringMatching(pattern)))
}, 150_000)
