---@meta
-- What runtime/binding/tokenizer.c gives Lua.

---@class tide.native
---@field parse_tokenizer fun(text: string): userdata?, string the other settings as JSON, or a reason
---@field build_tokenizer fun(tables: userdata, settings: tide.TokenizerSettings): integer?, boolean|string
---@field encode_text fun(tables: userdata, text: string, special: boolean): tide.Tensor
---@field token_bytes fun(tables: userdata, id: any): string?, boolean?
---@field token_id fun(tables: userdata, spelled: string): integer?
---@field repair_utf8 fun(bytes: string, more: boolean): string, string

---@class tide
---@field tokenizer tide.tokenizer
