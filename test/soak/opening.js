const { LIMIT } = require('../support/kit-app')
const { call } = require('./client')
const { plan } = require('./plan')

async function useSessions({ instances: [first, second], send }, name) {
  const withSession = async (user, work) => {
    const signIn = await send(first, plan.signIn(user))
    if (!signIn.credentials) return
    await send(second, plan.read(signIn, 'GET /my/scoped-page'))
    await work(signIn)
    await send(second, plan.read(signIn))
  }
  await withSession(`${name}-own.0`, (signIn) => send(first, plan.logout(signIn)))
  await withSession(`${name}-team.0`, ({ user }) => send(first, plan.logoutBy(user)))
  await withSession(`${name}-rotated.0`, async (signIn) => {
    await Promise.all([first, second, first, second].map((instance) => send(instance, plan.update(signIn))))
    await send(first, plan.rotate(signIn))
  })
}

async function useLimit({ instances: [first, second], send }, name) {
  await send(first, plan.limit('fixed-window', name, LIMIT))
  await send(second, plan.limit('fixed-window', name, 1))
}

async function useValues({ instances: [first, second], send }, name) {
  const overtaken = send(first, plan.get('value', `${name}-race`, `gate=${name}`))
  await call(first, 'GET', `/gates/${name}/reached`)
  await send(first, plan.invalidate('value', `${name}-race`, 'key'))
  await call(first, 'POST', `/gates/${name}/open`)
  await overtaken
  await send(second, plan.get('value', `${name}-race`, 'wait=0'))

  await Promise.all([first, second].map((instance) => send(instance, plan.get('value', name, 'wait=5'))))
}

async function usePages({ instances: [first, second], send }, name) {
  await send(first, plan.getAs('tenant', name, 'ann'))
  await send(second, plan.getAs('tenant', name, 'bob'))

  await send(first, plan.get('made', `${name}-source`))
  await send(first, plan.invalidate('value', `${name}-source`, 'key'))
  await send(second, plan.get('made', `${name}-source`))

  await send(first, plan.hangUp(name, 1000))
  await send(second, plan.get('streamed', name))
}

/** The operations that start a round. They put the rules to the test, which random traffic does only by chance. */
async function opening(world) {
  for (const use of [useSessions, useLimit, useValues, usePages]) await use(world, `${world.round}-opening`)
}

module.exports = { opening }
