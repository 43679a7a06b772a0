local files = require "tide.files"
local fixture = require "spec.fixtures.tokenizer"
local json = require "tide.json"
local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"
local util = require "tide.util"

local COMMIT, WEIGHTS = ("c0"):rep(20), ("0123456789"):rep(1000)
-- From `git hash-object` and `sha256sum`.
local CONFIG_SHA1 = "9e26dfeeb6e641a33dae4961196235bdb965b21b"
local WEIGHTS_SHA256 = "4c207598af7a20db0e3334dd044399a40e467cb81b37f7ba05a4f76dcbd8fd59"

-- Small files come after a redirect within the hub, and weights from the second server.
local ANSWERS = [[
local plan = require "tide.json".read("spec", %q)
return function(request)
  local function answer(status, headers, body, length)
    return ("HTTP/1.1 %%d X\r\nConnection: close\r\nContent-Length: %%d\r\n%%s\r\n%%s"):format(status, length or #body,
      headers, request.method == "HEAD" and "" or body)
  end
  local name = request.path:match("/resolve/%%x+/(.*)") or request.path:match("^/stored/(.*)")
  local file = name and plan.files[name:gsub("%%%%20", " ")]
  if plan.status or name and not file then
    return answer(plan.status or 404, "X-Error-Message: Not for you\r\n", "no")
  elseif not name then
    return answer(200, "", plan.listing)
  elseif request.path:find("/resolve/") and name:find("safetensors$") then
    return answer(302, ('Location: %%s/stored/%%s\r\nX-Linked-Etag: "%%s"\r\nX-Linked-Size: %%d\r\n'):format(
      plan.store, name, file.checksum, file.size or #file.bytes), "moved")
  elseif request.path:find("/resolve/") then
    return answer(307, ("Location: %%s\r\n"):format(plan.loop and request.path or "/stored/" .. name), "moved")
  end
  local from = not plan.ignores_ranges and tonumber(request.from)
  local rest = file.bytes:sub((from or 0) + 1)
  return answer(from and 206 or 200, ('etag: W/"%%s"\r\n'):format(file.checksum), rest:sub(1, plan.most), #rest)
end]]

local function described(name, bytes)
  local is_large = name:find("safetensors$")
  local digest = native.open_digest(is_large and "sha256" or "sha1")
  native.add_to_digest(digest, (is_large and "" or ("blob %d\0"):format(#bytes)) .. bytes)
  return {bytes = bytes, checksum = native.digest_text(digest)}
end

describe("the hub", function()
  local served, servers, home, repository, snapshot, environment
  local getenv, stderr = os.getenv, io.stderr

  setup(function()
    served, servers = support.temporary_folder(), {}
    files.replace("spec", served .. "/answers.lua", ANSWERS:format(served .. "/plan.json"))
    for i = 1, 2 do
      local pipe = assert(io.popen(("exec '%s' --device cpu spec/fixtures/hub_server.lua %s"):format(_G.TIDE_PROGRAM,
        served)))
      local port, process = pipe:read():match("(%d+) (%d+)")
      servers[i] = {pipe = pipe, port = port, process = process, url = "http://127.0.0.1:" .. port}
    end
  end)

  teardown(function()
    for _, server in ipairs(servers) do
      support.shell("kill -9 " .. server.process)
      server.pipe:close()
    end
  end)

  before_each(function()
    home = support.temporary_folder()
    repository = home .. "/hub/models--an--example"
    snapshot, environment = repository .. "/snapshots/" .. COMMIT, {HF_HOME = home, HF_ENDPOINT = servers[1].url .. "/"}
    rawset(os, "getenv", function(name) return environment[name] end)
  end)

  after_each(function()
    rawset(os, "getenv", getenv)
    rawset(io, "stderr", stderr)
  end)

  local function serve(contents, changes)
    local plan, siblings = {files = {}, store = servers[2].url}, {}
    for name, bytes in pairs(contents or {["config.json"] = "{}", ["model.safetensors"] = WEIGHTS}) do
      plan.files[name] = type(bytes) == "table" and bytes or described(name, bytes)
      siblings[#siblings + 1] = {rfilename = name}
    end
    plan.listing = json.encode("spec", {sha = changes and changes.sha or COMMIT, siblings = siblings})
    files.replace("spec", served .. "/plan.json", json.encode("spec", util.merged(plan, changes)))
    files.replace("spec", served .. "/log", "")
  end

  local function log()
    return support.read_file(served .. "/log")
  end

  local function download(options)
    return tide.hub.download("an/example", options)
  end

  local function listing(folder)
    return (support.shell(("cd %s && find . ! -type d | LC_ALL=C sort | cut -c 3- | tr '\\n' ' '"):format(folder)))
  end

  local function printed(fn)
    rawset(io, "stderr", assert(io.tmpfile()))
    fn()
    io.stderr:seek "set"
    return io.stderr:read "*a"
  end

  support.on_cpu("fetches only what tide reads, into Hugging Face's layout, once", function()
    serve {
      ["config.json"] = "{}", ["model.safetensors"] = WEIGHTS, ["README.md"] = "", ["pytorch_model.bin"] = "",
      ["onnx/model.safetensors"] = "", ["additional_chat_templates/tool use.jinja"] = "", ["../../../config.json"] = "",
      ["additional_chat_templates/../../../../x.jinja"] = "",
    }
    assert.equal(snapshot, download())
    assert.equal("additional_chat_templates/tool use.jinja config.json model.safetensors ", listing(snapshot))
    assert.equal(7, select(2, listing(home):gsub("hub/models%-%-an%-%-example/", "")))
    assert.same({"../../blobs/" .. CONFIG_SHA1, "../../blobs/" .. WEIGHTS_SHA256, COMMIT, WEIGHTS, ""}, {
      native.read_link(snapshot .. "/config.json"), native.read_link(snapshot .. "/model.safetensors"),
      support.read_file(repository .. "/refs/main"), support.read_file(snapshot .. "/model.safetensors"),
      support.read_file(snapshot .. "/additional_chat_templates/tool use.jinja"),
    })
    serve()
    assert.equal(snapshot, tide.hub.resolve "hf:an/example@refs/pr/1")
    assert.equal(servers[1].port .. " GET /api/models/an/example/revision/refs%2Fpr%2F1 - -\n", log())
    serve(nil, {sha = ("1"):rep(40)})
    assert.equal(WEIGHTS, support.read_file(download() .. "/model.safetensors"))
    assert.is_nil(log():find("GET /stored"))
  end)

  support.on_cpu("gives a tokenizer without the weights, and the shards that an index names", function()
    serve {
      ["tokenizer.json"] = json.encode("spec", fixture.description()), ["merges.txt"] = "", ["a.safetensors"] = "a",
      ["b.safetensors"] = "b", ["consolidated.safetensors"] = "ab",
      ["model.safetensors.index.json"] = '{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}',
    }
    assert.same({258}, tide.tokenizer.load "hf:an/example":encode " the")
    assert.equal("tokenizer.json ", listing(snapshot))
    assert.equal("a.safetensors b.safetensors model.safetensors.index.json tokenizer.json ", listing(download()))
    environment.HF_HUB_OFFLINE = "yes"
    assert.equal(snapshot, download())
    os.remove(snapshot .. "/b.safetensors")
    support.fails(download, "cannot get an/example: offline use is on")
  end)

  support.on_cpu("sends the token to the endpoint alone", function()
    files.replace("spec", home .. "/token", "\239\187\191from_file\r\n")
    serve()
    download()
    for line in log():gmatch("[^\n]+") do
      assert.equal(line:match("%d+") == servers[1].port and "from_file" or "-", line:match("(%S+) %S+$"), line)
    end
    assert.matches(servers[2].port .. " GET /stored/model.safetensors - -", log(), 1, true)
    environment.HF_TOKEN = "from_variable"
    serve(nil, {status = 401})
    support.fails(function() download {revision = "other"} end, "answered 401 (Not for you)", "token has access")
    assert.matches("other from_variable", log())
    environment.HF_TOKEN = "a\r\nHost: b"
    support.fails(download, "the token in HF_TOKEN is not one word")
  end)

  support.on_cpu("resumes, within a run and from an earlier one, and trusts neither", function()
    local blob = repository .. "/blobs/" .. WEIGHTS_SHA256
    for _, case in ipairs {
      {"", {most = 4000}, "- 4000 8000 "}, {WEIGHTS:sub(1, 123), {}, "123 "}, {WEIGHTS, {}, ""},
      {WEIGHTS:sub(1, 123), {ignores_ranges = true}, "123 "}, {"bad", {}, "3 - "}, {WEIGHTS .. "long", {}, "- "},
    } do
      os.remove(blob)
      files.replace_together("spec", repository .. "/blobs", {[WEIGHTS_SHA256 .. ".incomplete"] = case[1]})
      serve(nil, case[2])
      assert.equal(WEIGHTS, support.read_file(download() .. "/model.safetensors"))
      local ranges = ""
      for from in log():gmatch("GET /stored/model%S* %S+ (%S+)") do
        ranges = ranges .. from .. " "
      end
      assert.same({case[3], false}, {ranges, files.exists(blob .. ".incomplete")})
    end
  end)

  support.on_cpu("shows a bar, unless told not to", function()
    serve {["model.safetensors"] = WEIGHTS:rep(200)}
    assert.matches("#%] 2/2  MB of model.safetensors", printed(download))
    environment.HF_HUB_CACHE, environment.HF_HUB_DISABLE_PROGRESS_BARS = home .. "/other", "1"
    assert.equal("", printed(download))
    assert.is_true(files.exists(home .. "/other/models--an--example/refs/main"))
  end)

  support.on_cpu("keeps nothing that is damaged, or whose name could leave the cache", function()
    local function weights(changes)
      return {["model.safetensors"] = util.merged({bytes = WEIGHTS, checksum = WEIGHTS_SHA256}, changes)}
    end
    for message, case in pairs {
      ["does not match its checksum"] = {weights {bytes = WEIGHTS:reverse()}},
      ["more than it announced"] = {weights {size = 5}},
      ["gives no checksum"] = {weights {checksum = "../../../" .. ("a"):rep(31)}},
      ["does not answer as the hub does"] = {nil, {sha = "../../../" .. ("a"):rep(31)}},
      ["redirects too often"] = {nil, {loop = true}},
      ["is not https"] = {weights(), {store = "file://" .. home}},
      ["only safetensors are read"] = {{["pytorch_model.bin"] = ""}},
      ["names '../x.safetensors'"] = {{["model.safetensors.index.json"] = '{"weight_map": {"x": "../x.safetensors"}}'}},
    } do
      serve(case[1], case[2])
      support.fails(download, "hub.download: cannot get an/example", message)
      assert.is_nil(listing(home):find("safetensors ") or listing(home):find("refs"))
    end
    for _, name in ipairs {"example", "../example", "an/..", "a/b/c", "a--b/c", "an/example?x"} do
      support.fails(function() tide.hub.resolve("hf:" .. name) end, 'name must be "owner/name"')
    end
    for _, load in ipairs {tide.models.load, tide.tokenizer.load} do
      support.fails(function() load "an/example" end, "No such file", "write hf:an/example")
    end
    for _, revision in ipairs {"", "../x", "a/../../x", "/x"} do
      support.fails(function() download {revision = revision} end, "revision must be")
    end
  end)

  support.on_cpu("uses the cache when it is offline, or the hub fails", function()
    serve()
    environment.HF_HUB_OFFLINE = "1"
    support.fails(download, "offline use is on")
    assert.equal("", log())
    environment.HF_HUB_OFFLINE = "0"
    download()
    serve(nil, {status = 503})
    assert.matches("using the cached an/example: the server answered 503", printed(download))
    serve()
    environment.HF_HUB_OFFLINE = "1"
    assert.same({snapshot, snapshot, ""}, {download(), download {revision = COMMIT}, log()})
  end)
end)
