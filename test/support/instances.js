const { spawn } = require('node:child_process')
const { once } = require('node:events')
const { atEnd } = require('./cleanup')

/** Serves an app on a free loopback port until the test file ends. Pass the URL to supertest or fetch. */
async function listen(app) {
  const server = app.listen(0, '127.0.0.1')
  await once(server, 'listening')
  atEnd(() => server.close().closeAllConnections())
  return `http://127.0.0.1:${server.address().port}`
}

/**
 * Runs `createApp(settings)` in a process of its own and serves the Express app that it returns. The function travels
 * as text, so it must `require` what it uses, and `settings` as JSON.
 */
async function startInstance(createApp, settings = {}) {
  const program = `
    process.on('disconnect', () => process.exit())
    Promise.resolve((${createApp})(${JSON.stringify(settings)})).then((app) => {
      const server = app.listen(0, '127.0.0.1', () => process.send(server.address().port))
      // A request fails if it is sent just as the server closes the idle connection.
      server.keepAliveTimeout = 0
    })`
  const child = spawn(process.execPath, ['-e', program], { cwd: __dirname, stdio: ['ignore', 1, 2, 'ipc'] })
  const exited = once(child, 'exit')
  const kill = async () => {
    child.kill('SIGKILL')
    await exited
  }
  atEnd(kill)
  const port = await new Promise((resolve, reject) => {
    child.once('message', resolve).once('exit', () => reject(new Error('The instance ended before it listened')))
  })
  return { url: `http://127.0.0.1:${port}`, child, kill }
}

module.exports = { listen, startInstance }
