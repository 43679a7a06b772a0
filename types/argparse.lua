---@meta argparse
-- The part of argparse that tide and its examples use.

---An argument, an option or a flag. Each method sets a property, and returns the element.
---@class argparse.Element
---@field args fun(self: argparse.Element, count: integer|string): argparse.Element
---@field argname fun(self: argparse.Element, name: string): argparse.Element
---@field choices fun(self: argparse.Element, choices: string[]): argparse.Element
---@field count fun(self: argparse.Element, count: integer|string): argparse.Element

---@class argparse.Parser
local Parser = {}

---@param name string
---@param description? string
---@param default? string
---@param convert? function
---@return argparse.Element
function Parser:argument(name, description, default, convert) end

---@param name string
---@param description? string
---@param default? string
---@param convert? function
---@return argparse.Element
function Parser:option(name, description, default, convert) end

---@param name string
---@param description? string
---@return argparse.Element
function Parser:flag(name, description) end

---@param words? string[] by default `arg`
---@return table<string, any>
function Parser:parse(words) end

---Prints the usage and the message, and ends the process.
---@param message string
function Parser:error(message) end

---@param name string
---@param description? string
---@return argparse.Parser
return function(name, description) end
