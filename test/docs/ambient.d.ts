// What the snippets in the manual may use without declaring it.
declare const app: import('express').Express
declare const req: import('express').Request
declare const res: import('express').Response
declare const handler: import('express').RequestHandler
declare const redis: import('ioredis').Redis
declare const pool: import('pg').Pool
declare const secret: string
declare const cache: ReturnType<typeof import('express-redis-kit').createCache>
declare const id: number
declare function findProduct(
  id: number | string,
  options?: { signal: AbortSignal },
): Promise<{ id: number; name: string } | null>
declare class AppModule {}
declare function beforeEach(hook: () => Promise<void>): void
declare function afterAll(hook: () => Promise<void>): void
declare const sessions: import('express-redis-kit').SessionMiddleware
declare const store: import('express-session').Store
declare const oldSecret: string
declare const newSecret: string
declare function checkPassword(req: import('express').Request): Promise<{ id: number } | undefined>
declare function complete(prompt: string, maxTokens: number): Promise<{ text: string; tokens: number }>
declare function getToken(): Promise<string>
declare function findProducts(ids: number[]): Promise<{ id: number; name: string }[]>
declare function renameProduct(id: number, name: string): Promise<{ id: number; name: string }>
declare function findBestSellers(): Promise<{ id: number; name: string }[]>
declare function fetchToken(): Promise<{ token: string; expires_in: number }>
declare function purgeCdn(invalidated: unknown): Promise<void>
