import { call, onUse, show } from './helpers.mjs'
import { shownAccount } from './sessions.mjs'

const COMMANDS = {
  status: () => 'status',
  limits: () => 'limits top school --rows 5',
  sessions: () => `sessions list ${shownAccount()?.id ?? 1}`,
}
const describe = () => 'The command failed.'

/** Only the latest press has the terminal, whichever command ends last. */
let latest

async function run(command) {
  const prompt = `$ npx express-redis-kit ${command}\n`
  const running = call('/tour/command', { command })
  latest = running
  show('terminal', prompt)
  const { output, succeeded } = (await running).body
  if (latest !== running) return
  show('terminal', prompt + output)
  if (!succeeded) show('command-result', describe(), 'bad')
}

for (const [name, command] of Object.entries(COMMANDS)) {
  onUse(`command-${name}`, 'command-result', describe, () => run(command()))
}
