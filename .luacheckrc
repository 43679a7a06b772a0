std = "luajit"
max_line_length = 120
include_files = {
  "lua/**/*.lua", "kernels/*/*.lua", "examples/**/*.lua", "scripts/*.lua", "spec/**/*.lua", "types/*.lua",
}

files["spec/**/*_spec.lua"] = {std = "+busted"}
files["types/"] = {unused = false} -- declarations have no bodies
