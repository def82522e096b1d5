declare module 'proxy-addr' {
  import type { IncomingMessage } from 'node:http'

  /** Walks from the connection's address back through X-Forwarded-For, and stops at the first that is not trusted. */
  function proxyAddr(req: IncomingMessage, trust: (address: string | undefined) => boolean): string | undefined
  namespace proxyAddr {
    function compile(ranges: string[]): (address: string) => boolean
  }
  export = proxyAddr
}
