// A sandbox's life through the JavaScript SDK.
import assert from 'node:assert/strict'
import { mkdtempSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import test from 'node:test'
import { CommandExitError, Sandbox, SandboxError, Template, Volume } from 'e2b'

// An emulated guest is slow.
const slow = { timeoutMs: 3_600_000, requestTimeoutMs: 900_000 }

test('commands, files, a pause and a fork', async (t) => {
  const box = await Sandbox.create({ ...slow, metadata: { 'a b': 'js&%' }, envs: { WHO: 'js' } })
  t.after(() => box.kill())
  assert.equal((await box.commands.run('echo $WHO', slow)).stdout, 'js\n')
  await assert.rejects(box.commands.run('exit 3', slow), CommandExitError)
  await assert.rejects(box.commands.run('read _ kib _ </proc/meminfo; dd if=/dev/zero of=/dev/null bs=$((kib - 1024))K count=1', slow), /out of memory/)
  await box.files.write([{ path: 'd/one', data: '1' }, { path: 'd/two', data: new Blob(['2']).stream() }])
  assert.equal(await (await fetch(await box.downloadUrl('d/two'))).text(), '2')
  const expired = await fetch(await box.downloadUrl('d/two', { useSignatureExpiration: -10 }))
  assert.deepEqual(await expired.json(), { code: 401, message: 'signature is already expired' })

  const { pid } = await box.commands.run('read word; echo got $word', { background: true, stdin: true, timeoutMs: 0 })
  assert.deepEqual([await box.pause(), await box.pause(), await box.isRunning()], [true, false, false])
  const listed = await Sandbox.list({ query: { metadata: { 'a b': 'js&%' } } }).nextItems()
  assert.deepEqual(listed.map((s) => [s.sandboxId, s.state]), [[box.sandboxId, 'paused']])
  await box.connect(slow)
  const [child] = await box.fork(slow)
  t.after(() => child.kill())
  const reader = await child.commands.connect(pid, slow)
  await child.commands.sendStdin(pid, 'it\n')
  assert.equal((await reader.wait()).stdout, 'got it\n')
  assert.deepEqual([await child.kill(), await child.kill(), await child.isRunning()], [true, false, false])
})

test('a volume', async (t) => {
  const volume = await Volume.create('js-volume')
  await volume.makeDir('/in', slow)
  await volume.writeFile('/in/given', new Blob(['api\n']).stream())
  const box = await Sandbox.create({ ...slow, volumeMounts: { '/data': volume } })
  t.after(() => box.kill().then(() => Volume.destroy(volume.volumeId)))
  assert.equal((await box.commands.run('echo 2 >>/data/in/given; cat /data/in/given', slow)).stdout, 'api\n2\n')
  const again = await Volume.connect(volume.volumeId)
  assert.equal(await again.readFile('/in/given'), 'api\n2\n')
  assert.deepEqual((await again.list('/in')).map((entry) => [entry.name, entry.size]), [['given', 6]])
  assert.equal(await again.exists('/absent'), false)
})

test('what is not offered is refused', async () => {
  await assert.rejects(Sandbox.create('base', { mcp: { duckduckgo: {} } }), (e) => e instanceof SandboxError && /does not offer/.test(e.message))
})

test('a template', async (t) => {
  const fileContextPath = mkdtempSync(`${tmpdir()}/context-`)
  writeFileSync(`${fileContextPath}/note.txt`, 'copied')
  const recipe = Template({ fileContextPath }).fromTemplate('base').copy('*.txt', '/srv/')
  await Template.build(recipe, 'sdk-js:v1', { cpuCount: 1, memoryMB: 256, requestTimeoutMs: slow.requestTimeoutMs })
  const box = await Sandbox.create('sdk-js:v1', slow)
  t.after(() => box.kill())
  assert.equal(await box.files.read('/srv/note.txt'), 'copied')
})
