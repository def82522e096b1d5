const { once } = require('node:events')
const http = require('node:http')
const http2 = require('node:http2')
const express = require('express')
const http2Express = require('http2-express')
const { atEnd } = require('./cleanup')
const { listen } = require('./instances')

/** Collects what a client gets. `complete` is false if the response was cut short or never came. */
function collect(register) {
  const answer = { status: undefined, headers: {}, text: '', complete: false }
  const read = (body) =>
    body
      .setEncoding('latin1')
      .on('data', (text) => {
        answer.text += text
      })
      .on('error', () => {})
  return new Promise((resolve) => register(answer, read, () => resolve(answer)))
}

/** Each `serve(app)` resolves with `send(path, options)`, which returns `{ answer, leave }`. */
const PROTOCOLS = {
  'HTTP/1.1': {
    createApp: () => express(),
    async serve(app) {
      const url = await listen(app)
      return (path, { method = 'GET', headers } = {}) => {
        const request = http.request(url + path, { method, headers: { host: 'shop.test', ...headers }, agent: false })
        const answer = collect((answer, read, done) =>
          request
            .on('error', done)
            .on('response', (response) => {
              Object.assign(answer, {
                status: response.statusCode,
                message: response.statusMessage,
                headers: response.headers,
              })
              read(response).on('close', () => done(Object.assign(answer, { complete: response.complete })))
            })
            .end(),
        )
        return { answer, leave: () => request.destroy() }
      }
    },
  },
  'HTTP/2': {
    createApp: () => http2Express(express),
    async serve(app) {
      const server = http2.createServer(app).listen(0, '127.0.0.1')
      await once(server, 'listening')
      const client = http2.connect(`http://127.0.0.1:${server.address().port}`)
      atEnd(() => {
        server.close()
        client.destroy()
      })
      return (path, { method = 'GET', headers } = {}) => {
        const stream = client.request({ ':path': path, ':method': method, ':authority': 'shop.test', ...headers }).end()
        const answer = collect((answer, read, done) =>
          read(stream)
            .on('response', (headers) => Object.assign(answer, { status: headers[':status'], headers: { ...headers } }))
            .on('close', () => done(Object.assign(answer, { complete: Boolean(answer.status) && !stream.rstCode }))),
        )
        return { answer, leave: () => stream.close(http2.constants.NGHTTP2_CANCEL) }
      }
    },
  },
}

module.exports = { PROTOCOLS }
