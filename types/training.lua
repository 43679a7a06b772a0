---@meta _
-- What training adds to tide and tide.native.

---@class tide
---@field train tide.train

---@class tide.native
---@field sync_folder fun(path: string): boolean?, string?
---@field remove_stale_drafts fun(folder: string, name: string)
---@field hold_signals fun()
---@field release_signals fun()
---@field was_signalled fun(): boolean
