// The code interpreter through its JavaScript SDK.
import assert from 'node:assert/strict'
import test from 'node:test'
import { Sandbox } from '@e2b/code-interpreter'

const slow = { timeoutMs: 3_600_000, requestTimeoutMs: 900_000 }

test('runCode', async (t) => {
  const box = await Sandbox.create(slow)
  t.after(() => box.kill())
  let streamed = ''
  const done = await box.runCode('print("é" * 50000); 6 * 7', { ...slow, onStdout: (m) => { streamed += m.line } })
  assert.deepEqual([done.text, streamed], ['42', `${'é'.repeat(50000)}\n`])
  assert.equal((await box.runCode('nothing', slow)).error.name, 'NameError')
  const context = await box.createCodeContext({ language: 'bash', cwd: '/usr' })
  assert.deepEqual((await box.runCode('pwd', { ...slow, context })).logs.stdout, ['/usr\n'])
})
