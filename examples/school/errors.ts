import type { ErrorRequestHandler } from 'express'

const QUERY_CANCELED = '57014'

/** An error whose message is meant for the client. */
export const httpError = (status: number, message: string): Error => Object.assign(new Error(message), { status })

/** After a 4xx or a 503 the client can send its request again. After a 500 it may have taken effect. */
export const answerError: ErrorRequestHandler = (error, _req, res, _next) => {
  const answer = (status: number, message: string) => void res.status(status).json({ error: message })
  if (/^ERK_REDIS_/.test(error.code)) return answer(503, 'Redis was unavailable.')
  if (error.code === 'ERK_SESSION_ENDED') return answer(409, 'The session ended during the request.')
  if (error.code === QUERY_CANCELED) return answer(503, 'Postgres took too long, so nothing was changed.')
  if (error.status < 500) return answer(error.status, error.message)
  console.error(error)
  answer(500, 'The school had an internal error.')
}
